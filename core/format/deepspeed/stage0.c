/* Without optimizer files the model file has the whole model, and any masters are in it too. */
#include "format/deepspeed/zero.h"

#include "catalog/sample.h"
#include "container/torch_tensor.h"

static const struct array *read_master(struct slice *slice, const struct value *value)
{
    struct stored_tensor stored;
    if (torch_tensor_parse(value, &stored, slice->loader->error))
        return array_stored(&stored, slice->loader->arena, slice->loader->error);
    error_prefix(slice->loader->error, "%s: a master", slice->model.file->path);
    return NULL;
}

static bool place_fused(struct slice *slice, const struct value *flats, bool *are_placed)
{
    for (size_t group = 0; *are_placed && group < value_length(flats); group++) {
        const struct array *flat = read_master(slice, value_at(flats, group));
        if (!flat || !zero_place_by_storage(slice, flat, 0, (int)group, are_placed))
            return false;
    }
    return true;
}

static const char *describe_values(struct slice *slice, const struct array *array)
{
    uint64_t digest;
    if (!array || !array_sample(array, slice->loader->read, &digest, slice->loader->error))
        return NULL;
    return arena_format(slice->scratch, slice->loader->error, "%s %" PRIx64, shape_text(&array->shape).text,
                        digest);
}

/* Unfused masters are whole but nameless: each is the one working copy that it rounds to. */
static bool place_unfused(struct slice *slice, const struct value *groups, bool *are_placed)
{
    static const struct tensor ambiguous;
    struct error *error = slice->loader->error;
    struct map by_values = { 0 };
    enum dtype working_dtype = catalog_main_dtype(slice->state->catalog);
    vector_each (each, &slice->state->catalog->tensors) {
        const char *key = (*each)->tied_to ? "" : describe_values(slice, (*each)->values);
        if (!key ||
            !map_put(&by_values, slice->scratch, key, map_get(&by_values, key) ? &ambiguous : *each, error))
            return false;
    }
    for (size_t group = 0; group < value_length(groups); group++)
        for (size_t i = 0; *are_placed && i < value_length(value_at(groups, group)); i++) {
            const struct array *master = read_master(slice, value_at(value_at(groups, group), i));
            const char *key =
                describe_values(slice, array_cast(master, working_dtype, slice->scratch, error));
            if (!key)
                return false;
            const struct tensor *tensor = map_get(&by_values, key);
            *are_placed = tensor && tensor != &ambiguous;
            if (*are_placed && !zero_set_master(slice, tensor->name, master, (int)group))
                return false;
        }
    return true;
}

/* With experts, each expert rank saves the optimizer's state in a file of its own. */
static bool find_optimizer(struct slice *slice, const struct value **optimizer)
{
    const struct folder_entry *expert_file =
        folder_match(slice->folder, "expp_rank_#_mp_rank_#_optim_states.pt");
    struct torch_file file = slice->model;
    if (expert_file && !torch_file_open(&file, slice->loader->files, expert_file->path, slice->scratch,
                                        slice->loader->error))
        return false;
    *optimizer = value_get(file.root, "optimizer");
    return true;
}

bool zero_place_stage0(struct slice *slice)
{
    const struct value *optimizer;
    if (!find_optimizer(slice, &optimizer))
        return false;
    if (value_is_none(optimizer))
        return zero_lose_masters(slice,
                                 "its *_optim_states.pt files, which hold the fp32 masters, are missing");

    const struct value *fused = value_get(optimizer, "fp32_groups_flat"),
                       *unfused = value_get(optimizer, "fp32_groups");
    bool are_placed = true;
    if (!fused && !unfused)
        return true;
    if (!place_fused(slice, fused, &are_placed) || (unfused && !place_unfused(slice, unfused, &are_placed)))
        return false;
    if (!are_placed)
        return zero_lose_masters(slice,
                                 "the masters have no names, and their values do not tell them all apart");
    return zero_add_groups(slice, value_get(optimizer, "optimizer_state_dict"),
                           value_length(fused ? fused : unfused));
}
