/* What ds_to_universal.py writes: the model files as they were, and a folder of whole masters. */
#include "format/deepspeed/zero.h"

#include "base/parallel.h"
#include "base/text.h"
#include "catalog/parameter_state.h"
#include "catalog/sample.h"
#include "container/torch_tensor.h"
#include "format/optimizer_state.h"

bool zero_is_universal(const struct folder *folder)
{
    return folder_subfolder(folder, "zero") != NULL;
}

/* Stands in for a master until the slices are joined. Reading it is a fault of ours, never of a file. */
static const struct array *not_yet_read(const struct array *deferred, struct error *error)
{
    (void)deferred;
    return error_null(error, ERROR_CORRUPT, "its master was never read");
}

static bool mark_trained(struct slice *slice, const struct slot *slot, int group)
{
    struct loader *loader = slice->loader;
    const struct tensor *tensor = catalog_find(slice->state->catalog, slot->name);
    const struct array *stand_in =
        array_deferred(DTYPE_F32, &slot->shape, not_yet_read, NULL, loader->arena, loader->error);
    if (!tensor && !slice->is_pipeline && !slice->is_stage3)
        return error_set(loader->error, ERROR_UNSUPPORTED, "%s: %s is trained but is not in the model file",
                         slice->folder->path, slot->name);
    return zero_set_master(slice, slot->name, stand_in, group);
}

bool zero_place_universal(struct slice *slice)
{
    struct loader *loader = slice->loader;
    const struct value *shapes = zero_param_shapes(slice);
    const struct folder *zero = folder_open_relative(slice->folder, "zero", slice->scratch, loader->error);
    if (!zero || (slice->is_stage3 && !zero_place_stage3(slice)))
        return false;
    if (!value_is_list(shapes) || value_get(slice->model.root, "num_experts"))
        return error_set(loader->error, ERROR_UNSUPPORTED, "%s: a universal checkpoint %s is not supported",
                         slice->folder->path,
                         value_is_list(shapes) ? "with experts" : "without param_shapes");

    const char *path = folder_file(zero, "optimizer_state.pt");
    struct torch_file optimizer = { 0 };
    if (path && !torch_file_open(&optimizer, loader->files, path, slice->scratch, loader->error))
        return false;
    const struct value *inner = value_get(optimizer.root, "optimizer_state_dict");
    inner = inner ? inner : optimizer.root;
    if (slice->is_stage3) {
        slice->optimizer.inner = inner;
        slice->optimizer.flat_count = value_length(shapes);
    }
    int *groups = NULL;
    if (!(slice->is_stage3 ? zero_find_sub_groups(slice, &groups)
                           : zero_add_groups(slice, inner, value_length(shapes))))
        return false;
    for (size_t flat = 0; flat < value_length(shapes); flat++) {
        slot_list slots;
        if (!zero_read_slots(slice, value_at(shapes, flat), &slots))
            return false;
        vector_each (slot, &slots)
            if (!mark_trained(slice, slot, groups ? groups[flat] : (int)flat) ||
                !vector_push(slice->scratch, slice->universal_names, slot->name, loader->error))
                return false;
    }
    return true;
}

struct masters {
    struct loader *loader;
    tensor_list tensors;
    text_list folders; /* of each */
    const char *kind;  /* the stem of the files at hand */
};

static bool visit_file(void *context, size_t index, const struct torch_file *file, struct error *error)
{
    struct masters *masters = context;
    struct tensor *tensor = masters->tensors.items[index];
    if (text_equals(masters->kind, "step"))
        return optimizer_state_add(masters->loader, tensor, "step", file->root, format_plain_tensor,
                                   masters->loader);
    const struct value *wrapped = value_get(file->root, "param");
    struct stored_tensor stored;
    if (!torch_tensor_parse(wrapped ? wrapped : file->root, &stored, error))
        return false;
    /* From stage 3 it is flat. */
    const struct shape *shape = &tensor->values->shape;
    if (stored.shape.rank == 1 ? stored.shape.dims[0] != tensor->values->count
                               : !shape_equals(&stored.shape, shape))
        return error_set(error, ERROR_CORRUPT, "holds %s, but the model file has %s",
                         shape_text(&stored.shape).text, shape_text(shape).text);
    struct arena *arena = masters->loader->arena;
    const struct array *values = array_range(array_stored(&stored, arena, error), 0, shape, arena, error);
    if (!text_equals(masters->kind, "fp32"))
        return tensor_add_moment(tensor, masters->kind, values, arena, error);
    tensor->values = values;
    return values != NULL;
}

static bool read_kind(struct masters *masters, const char *kind)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct loader *loader = masters->loader;
    text_list paths = { 0 };
    masters->kind = kind;
    vector_each (folder, &masters->folders) {
        const char *path = arena_format(&scratch, loader->error, "%s/%s.pt", *folder, kind);
        if (!path || !vector_push(&scratch, &paths, path, loader->error))
            return false;
    }
    return torch_files_visit(loader->files, &paths, visit_file, masters, loader->error);
}

/* The converter keeps just these. From stage 3 it leaves the step in optimizer_state.pt. */
static bool read_state(struct masters *masters, const struct slice *first)
{
    struct loader *loader = masters->loader;
    if (!read_kind(masters, "exp_avg") || !read_kind(masters, "exp_avg_sq"))
        return false;
    const struct value *step = value_get(value_item(value_get(first->optimizer.inner, "state"), 0), "step");
    if (!first->is_stage3)
        return read_kind(masters, "step");
    vector_each (tensor, &masters->tensors)
        if (step && !optimizer_state_add(loader, *tensor, "step", step, format_plain_tensor, loader))
            return false;
    return true;
}

/* The converter scrambles a run that used round_robin_gradients, and only the working copies show it. */
static bool check_against_working_copy(void *context, size_t index, struct error *error)
{
    const struct masters *masters = context;
    const struct tensor *tensor = masters->tensors.items[index];
    bool match = true;
    if (tensor->working_copy &&
        !array_starts_match(tensor->values, tensor->working_copy, masters->loader->read, &match, error))
        return false;
    if (match)
        return true;
    error_set(error, ERROR_CORRUPT, "%s/fp32.pt: differs from the weight in the model file",
              masters->folders.items[index]);
    return error_hint(error, "Either it is from another step, or ds_to_universal.py scrambled a run that "
                             "used round_robin_gradients. Use the checkpoint that it was made from.");
}

bool zero_is_stand_in(const struct array *array)
{
    while (array->kind == ARRAY_VIEW)
        array = array->view.source;
    return array->kind == ARRAY_DEFERRED && array->deferred.resolve == not_yet_read;
}

/* The masters are saved once, so the slices' stand-ins for them are no copies. */
static void forget_stand_ins(struct evidence *evidence)
{
    size_t kept = 0;
    vector_each (replica, &evidence->replicas)
        if (!zero_is_stand_in(replica->copy))
            evidence->replicas.items[kept++] = *replica;
    evidence->replicas.count = kept;
}

bool zero_read_universal_masters(const struct slice *first)
{
    struct loader *loader = first->loader;
    struct catalog *catalog = first->state->catalog;
    struct masters masters = { .loader = loader };
    struct map seen = { 0 };
    const struct folder *zero = folder_open_relative(first->folder, "zero", first->scratch, loader->error);
    vector_each (name, first->universal_names) {
        struct tensor *tensor = catalog_find(catalog, *name);
        if (!zero || !tensor || map_get(&seen, *name))
            continue;
        const char *folder = folder_subfolder(zero, *name);
        if (!(folder || format_missing_file(zero, *name, loader->error)) ||
            !map_put(&seen, first->scratch, *name, tensor, loader->error) ||
            !vector_push(first->scratch, &masters.folders, folder, loader->error) ||
            !vector_push(first->scratch, &masters.tensors,
                         tensor->tied_to ? catalog_find(catalog, tensor->tied_to) : tensor, loader->error))
            return false;
    }
    if (!zero || !read_kind(&masters, "fp32") ||
        (loader->wants_state && !optimizer_state_excuse(loader, read_state(&masters, first))))
        return false;
    catalog_refresh_ties(catalog);
    forget_stand_ins(&catalog->evidence);
    return parallel_run(masters.tensors.count, IO_THREADS, check_against_working_copy, &masters,
                        loader->error);
}
