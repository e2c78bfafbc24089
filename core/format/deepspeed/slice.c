/* Reads one model-parallel rank: first its working copies, then the masters over them, then the ties. */
#include "format/deepspeed/zero.h"

#include "base/text.h"
#include "format/replicas.h"
#include "io/path.h"

const struct value *zero_param_shapes(const struct slice *slice)
{
    const struct value *shapes = value_get(slice->model.root, "param_shapes");
    shapes = value_is_none(shapes) ? value_get(slice->optimizer.first.root, "param_shapes") : shapes;
    return value_is_none(shapes) ? NULL : shapes;
}

bool zero_read_slots(struct slice *slice, const struct value *shapes, slot_list *slots)
{
    struct error *error = slice->loader->error;
    uint64_t start = 0;
    *slots = (slot_list){ 0 };
    if (!format_check_tensors(value_pairs(shapes), error))
        return error_prefix(error, "%s", slice->model.file->path);
    for (size_t i = 0; i < value_pairs(shapes); i++) {
        struct slot slot = { .name = name_unwrap(value_text(value_key(shapes, i)), slice->scratch, error),
                             .start = start };
        if (!slot.name || !value_shape(value_item(shapes, i), &slot.shape, error) ||
            !vector_push(slice->scratch, slots, slot, error))
            return error_prefix(error, "%s: param_shapes", slice->model.file->path);
        start = min_u64(start + shape_count(&slot.shape), MAX_ELEMENTS + 1);
    }
    return true;
}

bool zero_set_master(struct slice *slice, const char *name, const struct array *master, int group)
{
    struct error *error = slice->loader->error;
    struct catalog *catalog = slice->state->catalog;
    if (!master)
        return error_prefix(error, "%s: %s", slice->folder->path, name);
    struct tensor *tensor = catalog_find(catalog, name);
    bool is_tied_layer = slice->is_pipeline && text_after(name, "tied_modules.");
    if (!tensor && slice->is_pipeline && !is_tied_layer)
        return error_set(error, ERROR_INCOMPLETE, "%s: the layer file that holds %s is missing",
                         slice->folder->path, name);
    if (tensor && is_tied_layer) /* an earlier stage has the same master */
        return replicas_add(slice->loader, (struct replica){ name, tensor->values, master, false });
    if (map_get(&slice->has_own_values, name))
        return error_set(error, ERROR_CORRUPT, "%s: %s has two places among the masters",
                         slice->model.file->path, name);

    if (!tensor) {
        slice->unlisted_dtype = slice->unlisted_dtype ? slice->unlisted_dtype : catalog_main_dtype(catalog);
        if (!(tensor = catalog_add(catalog, name, master, error)))
            return false;
        tensor->working_dtype = slice->unlisted_dtype ? slice->unlisted_dtype : master->dtype;
    } else if (!slice->is_stage3) {
        if (!shape_equals(&tensor->values->shape, &master->shape))
            return error_set(error, ERROR_CORRUPT, "%s: %s is %s there, but %s among the masters",
                             slice->model.file->path, name, shape_text(&tensor->values->shape).text,
                             shape_text(&master->shape).text);
        tensor->working_copy = tensor->values;
    }
    tensor->values = master;
    tensor->group = group;
    tensor->is_own_parameter = true;
    return map_put(&slice->has_own_values, slice->scratch, tensor->name, tensor, error);
}

bool zero_lose_masters(struct slice *slice, const char *reason)
{
    struct catalog *catalog = slice->state->catalog;
    if (catalog_main_dtype(catalog) == DTYPE_F32)
        return true;
    catalog->masters_lost = arena_format(catalog->arena, slice->loader->error, "In %s, %s",
                                         path_name(slice->folder->path), reason);
    return catalog->masters_lost != NULL;
}

static bool read_shared_params(struct slice *slice)
{
    const struct value *shared = value_get(slice->model.root, "shared_params");
    struct catalog *catalog = slice->state->catalog;
    for (size_t i = 0; i < value_pairs(shared); i++) {
        const char *alias =
            name_unwrap(value_text(value_key(shared, i)), slice->scratch, slice->loader->error);
        const char *name =
            name_unwrap(value_text(value_item(shared, i)), catalog->arena, slice->loader->error);
        if (!alias || !name)
            return error_prefix(slice->loader->error, "%s: shared_params", slice->model.file->path);
        struct tensor *copy = catalog_find(catalog, alias), *original = catalog_find(catalog, name);
        if (!copy || copy->tied_to || copy == original)
            continue;
        /* Stages 1 and 2 pair parameters by address, which unrelated empty ones share too. */
        if (!copy->values || (original && original->values && copy->values->count &&
                              shape_equals(&copy->values->shape, &original->values->shape)))
            copy->tied_to = name;
    }
    return true;
}

/* Any one name of a tie may be the one that the optimizer knows. */
static void share_tied_values(struct slice *slice)
{
    struct catalog *catalog = slice->state->catalog;
    vector_each (each, &catalog->tensors) {
        struct tensor *copy = *each, *original = catalog_find(catalog, copy->tied_to);
        if (!original || !map_get(&slice->has_own_values, copy->name))
            continue;
        if (map_get(&slice->has_own_values, original->name)) {
            copy->tied_to = NULL;
            continue;
        }
        tensor_tie(original, copy);
        original->tied_to = NULL;
    }
    catalog_refresh_ties(catalog);
}

static bool place_masters(struct slice *slice)
{
    if (zero_is_universal(slice->folder))
        return zero_place_universal(slice);
    if (!zero_read_optimizer(slice))
        return false;
    if (slice->is_stage3)
        return zero_place_stage3(slice);
    return slice->optimizer.ranks ? zero_place_flat_groups(slice) : zero_place_stage0(slice);
}

static bool read_buffer_names(struct slice *slice)
{
    const struct value *names = value_get(slice->model.root, "buffer_names");
    for (size_t i = 0; i < value_length(names); i++) {
        const char *name = name_unwrap(value_text(value_at(names, i)), slice->scratch, slice->loader->error);
        if (!name || !map_put(&slice->buffers, slice->scratch, name, name, slice->loader->error))
            return error_prefix(slice->loader->error, "%s: buffer_names", slice->model.file->path);
    }
    return true;
}

static bool read_working_copies(struct slice *slice)
{
    struct error *error = slice->loader->error;
    const struct value *module = value_get(slice->model.root, "module");
    if (slice->is_pipeline)
        return slice->index > 0 || zero_read_layers(slice);
    slice->state->ties_empty = slice->is_stage3;
    if (!state_dict_add_all(slice->state, "", module) ||
        !state_dict_read_modules(slice->state->catalog, module, error))
        return error_prefix(error, "%s", slice->model.file->path);
    return read_buffer_names(slice) && zero_read_experts(slice);
}

bool zero_read_slice(struct slice *slice)
{
    if (!read_working_copies(slice) || !place_masters(slice) || !zero_stack_experts(slice) ||
        !read_shared_params(slice))
        return false;
    share_tied_values(slice);

    /* From stage 2 on, the list of frozen parameters is None only if they were excluded. */
    const struct value *frozen = value_get(slice->model.root, "frozen_param_shapes");
    const struct value *stage = value_get(slice->optimizer.state, "zero_stage");
    bool lists_frozen = slice->is_stage3 || value_integer(value_argument(stage, 0), 0) == 2;
    slice->state->catalog->omits_frozen = lists_frozen && frozen && value_is_none(frozen);
    return true;
}
