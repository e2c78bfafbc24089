/* Stages 1 and 2, and BF16_Optimizer: each group is one flat buffer, cut into equal parts by rank. */
#include "format/deepspeed/zero.h"

#include "catalog/sample.h"

bool zero_place_slots(struct slice *slice, const struct array *flat, const slot_list *slots, int group)
{
    struct loader *loader = slice->loader;
    vector_each (slot, slots)
        if (!zero_set_master(slice, slot->name,
                             array_range(flat, slot->start, &slot->shape, loader->arena, loader->error),
                             group))
            return false;
    return true;
}

/* The working copies that share one storage. */
struct storage_group {
    const struct stored_tensor *first;
    slot_list slots;
    uint64_t end;
};

typedef VECTOR(struct storage_group *) storage_groups;

static bool group_by_storage(struct slice *slice, storage_groups *groups)
{
    struct error *error = slice->loader->error;
    struct map by_storage = { 0 };
    vector_each (each, &slice->state->catalog->tensors) {
        const struct stored_tensor *origin = map_get(&slice->state->origins, (*each)->name);
        if (!origin || (*each)->tied_to || (*each)->group != NO_GROUP || !shape_count(&origin->shape))
            continue;
        const char *key = arena_format(slice->scratch, error, "%p %" PRIu64, (const void *)origin->blob.file,
                                       origin->blob.offset);
        struct storage_group *group = key ? map_get(&by_storage, key) : NULL;
        if (!group && (!key || !(group = arena_new(slice->scratch, struct storage_group, error)) ||
                       !map_put(&by_storage, slice->scratch, key, group, error) ||
                       !vector_push(slice->scratch, groups, group, error)))
            return false;
        struct slot slot = { (*each)->name, origin->shape, origin->offset };
        group->first = group->first ? group->first : origin;
        group->end = max_u64(group->end, slot.start + shape_count(&slot.shape));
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

bool zero_place_by_storage(struct slice *slice, const struct array *flat, uint64_t max_padding, int group,
                           bool *is_placed)
{
    storage_groups groups = { 0 };
    const struct storage_group *found = NULL;
    size_t matches = 0;
    if (!group_by_storage(slice, &groups))
        return false;
    vector_each (each, &groups) {
        bool match = false;
        if ((*each)->end <= flat->count && flat->count - (*each)->end <= max_padding &&
            !mirrors_storage(slice, flat, *each, &match))
            return false;
        found = match ? *each : found;
        matches += match;
    }
    *is_placed = matches == 1 || flat->count == 0;
    return matches != 1 || zero_place_slots(slice, flat, &found->slots, group);
}

/* With zero_optimization.parameter_alignment, padding follows each parameter. */
static bool insert_alignment(struct slice *slice, size_t group, slot_list *slots, uint64_t *end)
{
    const struct value *paddings =
        value_at(value_get(slice->optimizer.state, "param_alignment_paddings"), group);
    *end = 0;
    for (size_t i = 0; i < slots->count; i++) {
        uint64_t padding = paddings ? (uint64_t)value_integer(value_at(paddings, i), -1) : 0;
        if (padding > MAX_ELEMENTS || *end > MAX_ELEMENTS)
            return error_set(slice->loader->error, ERROR_CORRUPT,
                             "%s: its paddings do not fit its parameters", slice->optimizer.first.file->path);
        slots->items[i].start = *end;
        *end += shape_count(&slots->items[i].shape) + padding;
    }
    return true;
}

/* A working copy is a view of a buffer laid out like the masters, so its offset must be its slot's. */
static bool check_offsets(struct slice *slice, const slot_list *slots, uint64_t total)
{
    vector_each (slot, slots) {
        const struct stored_tensor *origin = map_get(&slice->state->origins, slot->name);
        uint64_t storage_count = origin ? origin->blob.size / dtype_size(origin->dtype) : 0;
        if (origin && shape_count(&slot->shape) && storage_count >= total &&
            storage_count - total < 2 * slice->optimizer.ranks && origin->offset != slot->start)
            return error_set(slice->loader->error, ERROR_CORRUPT,
                             "%s: param_shapes and the working copies disagree on where %s lies",
                             slice->model.file->path, slot->name);
    }
    return true;
}

static bool place_listed(struct slice *slice, size_t group, slot_list *slots)
{
    struct loader *loader = slice->loader;
    const struct zero_optimizer *optimizer = &slice->optimizer;
    uint64_t end, ranks = optimizer->ranks;
    if (!insert_alignment(slice, group, slots, &end))
        return false;
    uint64_t partitions = (uint64_t)value_integer(
        value_at(value_get(optimizer->state, "partition_count"), group), (int64_t)ranks);
    if (partitions != ranks)
        return zero_place_experts(slice, group, partitions, slots);

    const struct array *flat = array_concat(optimizer->parts[group].items, optimizer->parts[group].count, 0,
                                            loader->arena, loader->error);
    if (!flat)
        return error_prefix(loader->error, "%s: group %zu", slice->folder->path, group);
    /* Saved masters may lose their padding, but never a real element. */
    if (flat->count < end || flat->count - end >= 2 * ranks)
        return error_set(loader->error, ERROR_CORRUPT,
                         "%s: group %zu has %" PRIu64 " elements, but the optimizer files hold %" PRIu64
                         ": they are not from one save",
                         slice->model.file->path, group, end, flat->count);
    return check_offsets(slice, slots, end) && zero_place_slots(slice, flat, slots, (int)group);
}

static bool place_unlisted(struct slice *slice, size_t group)
{
    struct loader *loader = slice->loader;
    const struct zero_optimizer *optimizer = &slice->optimizer;
    const struct array *flat = array_concat(optimizer->parts[group].items, optimizer->parts[group].count, 0,
                                            loader->arena, loader->error);
    bool is_placed;
    if (!flat || !zero_place_by_storage(slice, flat, 2 * optimizer->ranks - 1, (int)group, &is_placed))
        return error_prefix(loader->error, "%s: group %zu", slice->folder->path, group);
    return is_placed ||
           zero_lose_masters(
               slice,
               "nothing records which parameters the masters belong to, and their values do not show it");
}

bool zero_place_flat_groups(struct slice *slice)
{
    struct zero_optimizer *optimizer = &slice->optimizer;
    const struct value *shapes = zero_param_shapes(slice);
    if (value_is_list(shapes) && value_length(shapes) != optimizer->flat_count)
        return error_set(slice->loader->error, ERROR_CORRUPT,
                         "%s: has %zu groups, but the optimizer files have %zu", slice->model.file->path,
                         value_length(shapes), optimizer->flat_count);
    for (size_t group = 0; group < optimizer->flat_count; group++) {
        slot_list slots, *mapped = &optimizer->mapped[group];
        bool is_placed;
        if (value_is_list(shapes))
            is_placed =
                zero_read_slots(slice, value_at(shapes, group), &slots) && place_listed(slice, group, &slots);
        else if (slice->is_pipeline && mapped->count)
            is_placed = zero_shape_mapped_slots(slice, mapped) && place_listed(slice, group, mapped);
        else
            is_placed = place_unlisted(slice, group);
        if (!is_placed)
            return false;
    }
    return zero_add_groups(slice, optimizer->inner, optimizer->flat_count);
}
