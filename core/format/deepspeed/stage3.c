/* Stage 3: each parameter is padded to a multiple of the ranks and cut alone. A rank's flat buffer holds its
 * piece of each trained parameter, and its model file its piece of each frozen one. */
#include "format/deepspeed/zero.h"

#include "container/torch_tensor.h"
#include "format/groups.h"

static void clear_placeholders(struct slice *slice)
{
    const struct shape *placeholder = SHAPE(zero_version_is_before(slice, 6, 0) ? 1 : 0);
    vector_each (each, &slice->state->catalog->tensors)
        if (shape_equals(&(*each)->values->shape, placeholder) && !map_get(&slice->buffers, (*each)->name) &&
            (!placeholder->dims[0] || dtype_is_castable((*each)->working_dtype)))
            (*each)->values = NULL;
}

static bool wrong_size(struct slice *slice, size_t flat, uint64_t expected, size_t rank)
{
    error_set(slice->loader->error, ERROR_CORRUPT,
              "%s: flat buffer %zu should have %" PRIu64
              " elements in each optimizer file, but rank %zu has %" PRIu64,
              slice->folder->path, flat, expected, rank, slice->optimizer.parts[flat].items[rank]->count);
    return error_hint(
        slice->loader->error,
        "Check that every file is from one save, and that an offloaded_tensors folder was copied too.");
}

/* All ranks' buffers end to end, so that a parameter is one strided view, however many ranks there are. */
static const struct array *stack_ranks(struct slice *slice, size_t flat, uint64_t length)
{
    struct loader *loader = slice->loader;
    array_list *parts = &slice->optimizer.parts[flat];
    for (size_t rank = 0; rank < parts->count; rank++) {
        const struct array **part = &parts->items[rank];
        bool is_swap_file = (*part)->kind == ARRAY_STORED && (*part)->stored.blob->kind == BLOB_PLAIN &&
                            folder_subfolder(slice->folder, "offloaded_tensors");
        if (is_swap_file ? (*part)->count < length : (*part)->count != length) {
            wrong_size(slice, flat, length, rank);
            return NULL;
        }
        *part = array_range(*part, 0, SHAPE(length), loader->arena, loader->error);
    }
    return array_concat(parts->items, parts->count, 0, loader->arena, loader->error);
}

static uint64_t piece_count(const struct slice *slice, const struct slot *slot)
{
    return divide_up(shape_count(&slot->shape), slice->optimizer.ranks);
}

static bool place_flat(struct slice *slice, size_t flat, const slot_list *slots, int group)
{
    struct loader *loader = slice->loader;
    uint64_t length = 0, start = 0;
    vector_each (slot, slots)
        length = min_u64(length + piece_count(slice, slot), MAX_ELEMENTS + 1);
    const struct array *stacked = stack_ranks(slice, flat, length);
    vector_each (slot, slots) {
        const struct array *padded =
            array_view(stacked, SHAPE(slice->optimizer.ranks, piece_count(slice, slot)), SHAPE(length, 1),
                       start, loader->arena, loader->error);
        if (!stacked ||
            !zero_set_master(slice, slot->name,
                             array_range(padded, 0, &slot->shape, loader->arena, loader->error), group))
            return false;
        start += piece_count(slice, slot);
    }
    return stacked != NULL;
}

/* Before 0.5.4 param_shapes is one dict, and only the buffers' lengths show where each ends. */
static slot_list take_slots(const struct slice *slice, size_t flat, slot_list *rest)
{
    slot_list taken = { .items = rest->items };
    bool is_last = flat + 1 == slice->optimizer.flat_count;
    for (uint64_t length = 0;
         taken.count < rest->count && (is_last || length < slice->optimizer.parts[flat].items[0]->count);)
        length += piece_count(slice, &taken.items[taken.count++]);
    if (taken.count)
        *rest = (slot_list){ .items = rest->items + taken.count, .count = rest->count - taken.count };
    return taken;
}

static bool place_trained(struct slice *slice)
{
    const struct zero_optimizer *optimizer = &slice->optimizer;
    const struct value *shapes = zero_param_shapes(slice);
    const char *path = slice->model.file->path;
    if (!shapes || (zero_version_is_before(slice, 4, 4) && groups_count(optimizer->inner) > 1))
        return error_set(
            slice->loader->error, ERROR_UNSUPPORTED,
            "%s: this DeepSpeed release recorded no %s, so nothing says where each parameter lies", path,
            shapes ? "order for several parameter groups" : "shapes");
    if (value_is_list(shapes) && value_length(shapes) != optimizer->flat_count)
        return error_set(slice->loader->error, ERROR_CORRUPT,
                         "%s: lists %zu flat buffers, but the optimizer files have %zu", path,
                         value_length(shapes), optimizer->flat_count);
    int *groups;
    slot_list all, slots;
    if (!zero_find_sub_groups(slice, &groups) || !zero_read_slots(slice, shapes, &all))
        return false;
    for (size_t flat = 0; flat < optimizer->flat_count; flat++) {
        slots = take_slots(slice, flat, &all);
        if ((value_is_list(shapes) && !zero_read_slots(slice, value_at(shapes, flat), &slots)) ||
            !place_flat(slice, flat, &slots, groups[flat]))
            return false;
    }
    return true;
}

struct frozen {
    struct slice *slice;
    uint64_t ranks;
    slot_list slots;
    const struct array **pieces; /* per slot, each rank's */
};

static bool visit_model_file(void *context, size_t rank, const struct torch_file *file, struct error *error)
{
    struct frozen *frozen = context;
    const struct value *first = frozen->slice->model.root,
                       *fragments = value_get(file->root, "frozen_param_fragments");
    const struct value *shapes = value_get(first, "frozen_param_shapes");
    if (!zero_check_file_name(file, error) ||
        !zero_check_same(value_get(file->root, "global_steps"), value_get(first, "global_steps"), "step",
                         error))
        return false;
    for (size_t i = 0; i < frozen->slots.count; i++) {
        const struct slot *slot = &frozen->slots.items[i];
        const char *name = value_text(value_key(shapes, i));
        struct stored_tensor stored;
        if (!zero_check_same(value_key(fragments, i), value_key(shapes, i), "list of frozen parameters",
                             error) ||
            !torch_tensor_parse(value_item(fragments, i), &stored, error))
            return error_prefix(error, "%s", name);
        if (!shape_equals(&stored.shape, SHAPE(divide_up(shape_count(&slot->shape), frozen->ranks))))
            return error_set(error, ERROR_CORRUPT, "its piece of %s is %s, which is no share of %s", name,
                             shape_text(&stored.shape).text, shape_text(&slot->shape).text);
        if (!(frozen->pieces[i * frozen->ranks + rank] =
                  array_stored(&stored, frozen->slice->loader->arena, error)))
            return false;
    }
    return true;
}

static bool place_frozen(struct slice *slice, uint64_t ranks)
{
    struct loader *loader = slice->loader;
    struct frozen frozen = { .slice = slice, .ranks = ranks };
    text_list paths;
    if (!zero_rank_files(slice, RANK_MODEL_FILE, ranks, &paths) ||
        !zero_read_slots(slice, value_get(slice->model.root, "frozen_param_shapes"), &frozen.slots))
        return false;
    if (frozen.slots.count * ranks > MAX_PIECES)
        return error_set(loader->error, ERROR_UNSUPPORTED, "%s: has more than the limit of %d pieces",
                         slice->folder->path, MAX_PIECES);
    if (!(frozen.pieces = arena_array(slice->scratch, frozen.slots.count * ranks, sizeof *frozen.pieces,
                                      loader->error)) ||
        !torch_files_visit(loader->files, &paths, visit_model_file, &frozen, loader->error))
        return false;
    for (size_t i = 0; i < frozen.slots.count; i++) {
        const struct slot *slot = &frozen.slots.items[i];
        if (map_get(&slice->has_own_values, slot->name))
            continue; /* frozen after the optimizer took it */
        const struct array *padded =
            array_concat(frozen.pieces + i * ranks, ranks, 0, loader->arena, loader->error);
        if (!zero_set_master(slice, slot->name,
                             array_range(padded, 0, &slot->shape, loader->arena, loader->error), NO_GROUP))
            return false;
    }
    return true;
}

bool zero_place_stage3(struct slice *slice)
{
    uint64_t ranks = slice->optimizer.ranks;
    bool has_optimizer = ranks > 0;
    if (!has_optimizer)
        ranks = (uint64_t)value_integer(value_get(slice->model.root, "dp_world_size"), 0);
    text_list paths;
    if (!has_optimizer && zero_param_shapes(slice) && !zero_is_universal(slice->folder))
        return zero_rank_files(slice, RANK_OPTIMIZER_FILE, ranks, &paths); /* which reports them missing */
    clear_placeholders(slice);
    return (!has_optimizer || place_trained(slice)) && place_frozen(slice, ranks);
}
