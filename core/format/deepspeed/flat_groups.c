/* Stages 1 and 2, and BF16_Optimizer: each group is one flat buffer, cut into equal parts by rank. */
#include "format/deepspeed/zero.h"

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

/* `slots` is NULL if the group's names were not saved. */
static bool place_group(struct slice *slice, size_t group, slot_list *slots)
{
    struct loader *loader = slice->loader;
    const struct zero_optimizer *optimizer = &slice->optimizer;
    uint64_t end = 0, ranks = optimizer->ranks, max_padding = 2 * ranks - 1;
    if (slots && !insert_alignment(slice, group, slots, &end))
        return false;
    uint64_t partitions = (uint64_t)value_integer(
        value_at(value_get(optimizer->state, "partition_count"), group), (int64_t)ranks);
    if (partitions != ranks)
        return zero_place_experts(slice, group, partitions, slots);

    const struct array *flat = array_concat(optimizer->parts[group].items, optimizer->parts[group].count, 0,
                                            loader->arena, loader->error);
    if (!flat)
        return error_prefix(loader->error, "%s: group %zu", slice->folder->path, group);
    if (!slots) {
        slot_list found;
        bool is_found;
        return zero_find_slots(slice, flat, max_padding, &optimizer->mapped[group], &found, &is_found) &&
               (is_found ? zero_place_slots(slice, flat, &found, (int)group)
                         : zero_lose_nameless_masters(slice));
    }
    /* Saved masters may lose their padding, but never a real element. */
    if (flat->count < end || flat->count - end > max_padding)
        return error_set(loader->error, ERROR_CORRUPT,
                         "%s: group %zu has %" PRIu64 " elements, but the optimizer files hold %" PRIu64
                         ": they are not from one save",
                         slice->model.file->path, group, end, flat->count);
    return check_offsets(slice, slots, end) && zero_place_slots(slice, flat, slots, (int)group);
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
                zero_read_slots(slice, value_at(shapes, group), &slots) && place_group(slice, group, &slots);
        else if (slice->is_pipeline && mapped->count)
            is_placed = zero_shape_mapped_slots(slice, mapped) && place_group(slice, group, mapped);
        else
            is_placed = place_group(slice, group, NULL);
        if (!is_placed)
            return false;
    }
    return zero_add_groups(slice, optimizer->inner, optimizer->flat_count);
}
