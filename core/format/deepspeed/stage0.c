/* Without optimizer files the model file has the whole model, and any masters are in it too. */
#include "format/deepspeed/zero.h"

#include "base/text.h"
#include "format/groups.h"

#include <string.h>

static bool place_master(struct slice *slice, const struct value *value, const struct value *state,
                         bool is_flat, int group, bool *is_placed)
{
    const struct array *master = zero_read_part(slice, 0, value);
    slot_list slots;
    if (!master)
        return error_prefix(slice->loader->error, "%s: a master", slice->model.file->path);
    return zero_keep_state(slice, 0, master, state) &&
           (is_flat ? zero_find_slots : zero_find_slots_by_values)(slice, master, 0, NULL, &slots,
                                                                   is_placed) &&
           (!*is_placed || zero_place_slots(slice, master, &slots, group));
}

/* A fused optimizer has one flat master per group, and an unfused one a list of whole ones. */
static bool place_optimizer(struct slice *slice, const struct value *optimizer, bool is_first,
                            bool *are_placed)
{
    const struct value *fused = value_get(optimizer, "fp32_groups_flat"),
                       *groups = fused ? fused : value_get(optimizer, "fp32_groups");
    const struct value *inner = value_get(optimizer, "optimizer_state_dict");
    for (size_t group = 0; group < value_length(groups); group++) {
        const struct value *masters = value_at(groups, group);
        bool has_experts = value_integer(value_get(groups_at(inner, group), "moe"), 0);
        if (!*are_placed || (!is_first && !has_experts))
            continue;
        for (size_t i = 0; *are_placed && i < (fused ? 1 : value_length(masters)); i++)
            if (!place_master(slice, fused ? masters : value_at(masters, i),
                              zero_state_of(slice, inner, group, i), fused != NULL, (int)group, are_placed))
                return false;
        if (!*are_placed && has_experts && slice->stray_masters)
            return zero_refuse_stray_experts(slice, slice->stray_masters);
    }
    return !groups || zero_add_groups(slice, inner, value_length(groups));
}

/* With experts, each expert rank saves the optimizer's state in a file of its own. */
static bool list_optimizers(struct slice *slice, text_list *paths)
{
    uint64_t numbers[2];
    vector_each (entry, &slice->folder->entries)
        if (text_match(entry->name, "expp_rank_#_mp_rank_#_optim_states.pt", numbers) &&
            numbers[1] == slice->index &&
            !vector_push(slice->scratch, paths, entry->path, slice->loader->error))
            return false;
    return true;
}

/* Nothing else would show that the last expert rank's file is missing. */
static bool has_every_expert(const struct slice *slice)
{
    const char *marker = ".deepspeed_experts.";
    size_t placed = 0, experts = 0;
    vector_each (tensor, &slice->state->catalog->tensors) {
        experts += strstr((*tensor)->name, marker) != NULL;
        placed += strstr((*tensor)->name, marker) && (*tensor)->group != NO_GROUP;
    }
    return !placed || placed == experts;
}

bool zero_place_stage0(struct slice *slice)
{
    text_list paths = { 0 };
    bool are_placed = true;
    if (!list_optimizers(slice, &paths))
        return false;
    for (size_t i = 0; i < max_u64(paths.count, 1); i++) {
        struct torch_file file = slice->model;
        if (paths.count && !torch_file_open(&file, slice->loader->files, paths.items[i], slice->scratch,
                                            slice->loader->error))
            return false;
        /* A pipeline's model file may repeat the first rank's part of masters that are in optimizer files. */
        if (value_is_none(value_get(file.root, "optimizer")) ||
            value_get(value_get(file.root, "optimizer"), "partition_count"))
            return zero_lose_masters(slice,
                                     "the *_optim_states.pt files, which hold the fp32 masters, are missing");
        if (!place_optimizer(slice, value_get(file.root, "optimizer"), i == 0, &are_placed))
            return false;
    }
    return (are_placed && has_every_expert(slice)) || zero_lose_nameless_masters(slice);
}
