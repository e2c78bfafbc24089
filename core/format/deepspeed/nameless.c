/* Masters that were saved without names. A master, cast, equals its working copy, and the working copies are
 * views of a buffer with the masters' layout, unless they were cloned for saving. */
#include "format/deepspeed/zero.h"

#include "catalog/origin.h"
#include "catalog/sample.h"
#include "io/path.h"

enum { KEY_ELEMENTS = 8 };

static bool is_unplaced(const struct tensor *tensor)
{
    return tensor->group == NO_GROUP && !tensor->tied_to && tensor->values->count &&
           dtype_is_castable(tensor->values->dtype);
}

/* The working copies that share one storage. */
struct storage_group {
    const struct stored_tensor *first;
    slot_list slots;
    uint64_t end, count;
};

typedef VECTOR(struct storage_group *) storage_groups;

static bool group_by_storage(struct slice *slice, storage_groups *groups)
{
    struct error *error = slice->loader->error;
    struct map by_storage = { 0 };
    vector_each (each, &slice->state->catalog->tensors) {
        const struct stored_tensor *origin = map_get(&slice->state->origins, (*each)->name);
        if (!origin || !is_unplaced(*each))
            continue;
        const char *key = arena_format(slice->scratch, error, "%p %" PRIu64, (const void *)origin->blob.file,
                                       origin->blob.offset);
        struct storage_group *group = map_ensure(&by_storage, slice->scratch, key, sizeof *group, error);
        if (!group || (!group->first && !vector_push(slice->scratch, groups, group, error)))
            return false;
        struct slot slot = { (*each)->name, origin->shape, origin->offset };
        group->first = group->first ? group->first : origin;
        group->end = max_u64(group->end, slot.start + shape_count(&slot.shape));
        group->count += shape_count(&slot.shape);
        if (!vector_push(slice->scratch, &group->slots, slot, error))
            return false;
    }
    return true;
}

static bool mirrors_storage(struct slice *slice, const struct array *flat, const struct storage_group *group,
                            bool *match)
{
    struct error *error = slice->loader->error;
    const struct array *storage = array_blob(&group->first->blob, group->first->dtype, slice->scratch, error);
    const struct array *working = array_range(storage, 0, SHAPE(group->end), slice->scratch, error);
    const struct array *master = array_range(flat, 0, SHAPE(group->end), slice->scratch, error);
    return working && master && array_samples_match(master, working, slice->loader->read, match, error);
}

static bool find_by_storage(struct slice *slice, const struct array *flat, uint64_t max_padding,
                            slot_list *slots, bool *is_found)
{
    storage_groups groups = { 0 };
    size_t matches = 0;
    if (!group_by_storage(slice, &groups))
        return false;
    vector_each (each, &groups) {
        const struct storage_group *group = *each;
        /* Masters that keep all their padding are as long as the storage. */
        bool is_padded_alike = flat->count * dtype_size(group->first->dtype) == group->first->blob.size;
        bool match = group->count == group->end && group->end <= flat->count &&
                     (flat->count - group->end <= max_padding || is_padded_alike);
        if (match && !mirrors_storage(slice, flat, group, &match))
            return false;
        *slots = match ? group->slots : *slots;
        matches += match;
    }
    *is_found = matches == 1;
    return true;
}

static const char *key_at(struct slice *slice, const struct array *array, uint64_t first, uint64_t count)
{
    struct error *error = slice->loader->error;
    const struct array *start = array_range(array, first, SHAPE(count), slice->scratch, error);
    uint64_t digest;
    start = array_cast(start, slice->working_dtype, slice->scratch, error);
    return start && array_sample(start, slice->loader->read, &digest, error)
               ? arena_format(slice->scratch, error, "%" PRIx64, digest)
               : NULL;
}

static bool index_by_start(struct slice *slice)
{
    struct error *error = slice->loader->error;
    slice->working_dtype = catalog_main_dtype(slice->state->catalog);
    vector_each (each, &slice->state->catalog->tensors) {
        if (!is_unplaced(*each))
            continue;
        const char *key = key_at(slice, (*each)->values, 0, min_u64((*each)->values->count, KEY_ELEMENTS));
        tensor_list *tensors = map_ensure(&slice->by_start, slice->scratch, key, sizeof *tensors, error);
        if (!tensors || !vector_push(slice->scratch, tensors, *each, error))
            return false;
    }
    return true;
}

/* Counts, up to two, the working copies that the masters at `start` round to. */
static bool match_at(struct slice *slice, const struct array *flat, uint64_t start,
                     const struct tensor **found, size_t *matches)
{
    struct loader *loader = slice->loader;
    *matches = 0;
    for (uint64_t count = 1; count <= min_u64(flat->count - start, KEY_ELEMENTS); count++) {
        const char *key = key_at(slice, flat, start, count);
        if (!key)
            return false;
        const tensor_list *tensors = map_get(&slice->by_start, key);
        for (size_t i = 0; tensors && i < tensors->count && *matches < 2; i++) {
            const struct tensor *tensor = tensors->items[i];
            bool match = is_unplaced(tensor) && tensor->values->count <= flat->count - start;
            const struct array *master =
                match ? array_range(flat, start, &tensor->values->shape, slice->scratch, loader->error)
                      : flat;
            if (!master ||
                (match && !array_starts_match(master, tensor->values, loader->read, &match, loader->error)))
                return false;
            *found = match ? tensor : *found;
            *matches += match;
        }
    }
    return true;
}

/* param_slice_mappings names each place, and settles a choice between equal tensors, such as norms that
 * still round to one. Round robin makes it wrong, so the config must show that to be off. */
static const struct tensor *mapped_at(const struct slice *slice, const slot_list *mapped, size_t index,
                                      uint64_t start)
{
    const struct value *settings =
        value_get(value_get(slice->optimizer.first.root, "ds_config"), "zero_optimization");
    if (!mapped || index >= mapped->count || mapped->items[index].start != start || !settings ||
        value_integer(value_get(settings, "round_robin_gradients"), 0))
        return NULL;
    const struct tensor *tensor = catalog_find(slice->state->catalog, mapped->items[index].name);
    return tensor && is_unplaced(tensor) && tensor->values->count == mapped->items[index].shape.dims[0]
               ? tensor
               : NULL;
}

bool zero_find_slots_by_values(struct slice *slice, const struct array *flat, uint64_t max_padding,
                               const slot_list *mapped, slot_list *slots, bool *is_found)
{
    struct map taken = { 0 };
    uint64_t start = 0;
    *slots = (slot_list){ 0 };
    slice->stray_masters = NULL;
    if (!slice->by_start.count && !index_by_start(slice))
        return false;
    for (size_t matches = 1; matches && start < flat->count;) {
        const struct tensor *tensor = NULL;
        if (!match_at(slice, flat, start, &tensor, &matches))
            return false;
        tensor = matches > 1 ? mapped_at(slice, mapped, slots->count, start) : tensor;
        if (!tensor || map_get(&taken, tensor->name)) {
            *is_found = !matches && flat->count - start <= max_padding;
            slice->stray_masters = matches || *is_found ? NULL : array_origin_path(flat, start);
            return true;
        }
        if (!map_put(&taken, slice->scratch, tensor->name, tensor, slice->loader->error) ||
            !vector_push(slice->scratch, slots, ((struct slot){ tensor->name, tensor->values->shape, start }),
                         slice->loader->error))
            return false;
        start += tensor->values->count;
    }
    *is_found = start == flat->count;
    return true;
}

bool zero_find_slots(struct slice *slice, const struct array *flat, uint64_t max_padding,
                     const slot_list *mapped, slot_list *slots, bool *is_found)
{
    *slots = (slot_list){ 0 };
    *is_found = false;
    return find_by_storage(slice, flat, max_padding, slots, is_found) &&
           (*is_found || zero_find_slots_by_values(slice, flat, max_padding, mapped, slots, is_found));
}

/* Old releases widen the router's weight to fp32 as they run, and its master then rounds to nothing. */
static bool has_one_dtype(const struct slice *slice)
{
    vector_each (tensor, &slice->state->catalog->tensors)
        if (dtype_is_castable((*tensor)->working_dtype) && (*tensor)->working_dtype != slice->working_dtype)
            return false;
    return true;
}

/* One model file is a whole model, whichever save it is from. With experts it is only a part of one. */
bool zero_lose_nameless_masters(struct slice *slice)
{
    if (!slice->stray_masters)
        return zero_lose_masters(slice,
                                 "the masters have no names, and their values do not tell them all apart");
    if (value_get(slice->model.root, "num_experts") && !slice->is_pipeline && has_one_dtype(slice)) {
        error_set(slice->loader->error, ERROR_CORRUPT, "%s: has masters that match no weight in %s",
                  slice->stray_masters, slice->model.file->path);
        return format_hint_one_save(slice->loader->error);
    }
    const char *reason = arena_format(
        slice->scratch, slice->loader->error,
        "masters in %s round to no saved weight, so it or the model file may be from another save",
        path_name(slice->stray_masters));
    return reason && zero_lose_masters(slice, reason);
}

bool zero_refuse_stray_experts(const struct slice *slice, const char *path)
{
    error_set(slice->loader->error, ERROR_CORRUPT,
              "%s: has masters of experts that match no weight in the *expert_*_model_states.pt files",
              path ? path : slice->folder->path);
    return format_hint_one_save(slice->loader->error);
}
