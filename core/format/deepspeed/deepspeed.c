/* A DeepSpeed tag: its slices are a pipeline's stages, or tensor-parallel ranks, or just one. */
#include "format/deepspeed/zero.h"

#include "format/working_copies.h"

#include <stdio.h>

static bool probe(const struct folder *folder)
{
    bool has_parts =
        folder == folder->whole && (folder_match(folder, "*expert_#_mp_rank_#_model_states.pt") ||
                                    folder_match(folder, "layer_#-*model_states.pt"));
    return has_parts || zero_any_model_file(folder) ||
           folder_match(folder, "*zero_pp_rank_#_mp_rank_#*optim_states.pt");
}

static bool open_slice(struct slice *slice)
{
    struct loader *loader = slice->loader;
    const char *path = zero_model_file(slice->folder, slice->index, &slice->is_stage3);
    if (!path) {
        char name[64];
        snprintf(name, sizeof name, "*mp_rank_%02" PRIu64 "_model_states.pt", slice->index);
        return format_missing_file(
            slice->folder, name + !folder_match(slice->folder, "zero_pp_*_model_states.pt"), loader->error);
    }
    if (!torch_file_open(&slice->model, loader->files, path, slice->scratch, loader->error))
        return false;
    const struct value *module = value_get(slice->model.root, "module");
    slice->is_pipeline = module && value_is_none(module);
    return zero_check_file_name(&slice->model, loader->error) || error_prefix(loader->error, "%s", path);
}

static const char *describe(const struct slice *first, size_t slices)
{
    const struct value *stage = value_get(first->optimizer.state, "zero_stage");
    const struct value *configured =
        value_get(value_get(value_get(first->model.root, "ds_config"), "zero_optimization"), "stage");
    int64_t number =
        value_integer(value_argument(stage, 0), value_integer(configured, value_integer(stage, 0)));
    return arena_format(first->loader->arena, first->loader->error, "DeepSpeed ZeRO-%" PRId64 "%s%s%s",
                        first->is_stage3 ? 3 : number,
                        first->is_pipeline ? " pipeline"
                        : slices > 1       ? " AutoTP"
                                           : "",
                        value_get(first->model.root, "num_experts") ? " MoE" : "",
                        zero_is_universal(first->folder) ? " universal" : "");
}

static enum dtype configured_dtype(const struct slice *slice)
{
    const struct value *config = value_get(slice->model.root, "ds_config");
    if (value_integer(value_get(value_get(config, "fp16"), "enabled"), 0))
        return DTYPE_F16;
    return folder_match(slice->folder, "bf16_*") ||
                   value_integer(value_get(value_get(config, "bf16"), "enabled"), 0)
               ? DTYPE_BF16
               : DTYPE_NONE;
}

/* A pipeline's stages fill one catalog; a tensor-parallel rank fills its own. */
static struct catalog *read_other_slice(const struct slice *first, uint64_t index)
{
    struct loader *loader = first->loader;
    struct state_dict own = { .loader = loader, .scratch = first->scratch };
    struct slice slice = { .loader = loader,
                           .folder = first->folder,
                           .index = index,
                           .scratch = first->scratch,
                           .state = first->is_pipeline ? first->state : &own,
                           .states = first->states,
                           .universal_names = first->universal_names };
    if (!open_slice(&slice) || !(own.catalog = catalog_new(loader->arena, loader->error)))
        return NULL;
    if (!zero_check_same_model(slice.model.root, first->model.root, loader->error)) {
        error_prefix(loader->error, "%s", slice.model.file->path);
        return NULL;
    }
    if (slice.is_pipeline != first->is_pipeline || slice.is_stage3 != first->is_stage3)
        return error_null(loader->error, ERROR_CORRUPT, "%s: is from another kind of run than %s",
                          slice.model.file->path, first->model.file->path);
    if (!zero_read_slice(&slice))
        return NULL;
    /* Slices of masters do not join with slices of working copies. */
    if (!slice.is_pipeline && !slice.optimizer.ranks != !first->optimizer.ranks) {
        text_list paths;
        zero_rank_files(slice.optimizer.ranks ? first : &slice, RANK_OPTIMIZER_FILE,
                        slice.optimizer.ranks + first->optimizer.ranks, &paths);
        return NULL;
    }
    if (own.catalog->masters_lost)
        first->state->catalog->masters_lost = own.catalog->masters_lost;
    return slice.state->catalog;
}

/* ZenFlow and quantized training update the working copies by themselves. */
static bool check_masters(const struct slice *first)
{
    struct loader *loader = first->loader;
    const struct value *config = value_get(first->model.root, "ds_config");
    const struct value *quantization = value_get(
        value_get(value_get(config, "compression_training"), "weight_quantization"), "shared_parameters");
    loader->catalog->evidence.has_quantized_copies =
        !value_is_none(value_get(value_get(config, "zero_optimization"), "zenflow")) ||
        value_integer(value_get(quantization, "enabled"), 0);
    return working_copies_check(loader, true) ||
           (loader->error->kind == ERROR_CORRUPT &&
            error_hint(loader->error, "Copy every file from one save into a folder of its own. If the script "
                                      "swapped other weights in to "
                                      "save them, move the *_optim_states.pt files away."));
}

static bool load(struct loader *loader, const struct folder *folder)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    text_list universal_names = { 0 };
    struct map states = { 0 };
    struct catalog *catalog = loader->catalog, **catalogs;
    struct state_dict state = { .loader = loader, .catalog = catalog, .scratch = &scratch };
    struct slice first = { .loader = loader,
                           .folder = folder,
                           .scratch = &scratch,
                           .state = &state,
                           .states = &states,
                           .universal_names = &universal_names };
    if (!open_slice(&first))
        return false;
    int64_t count = value_integer(value_get(first.model.root, "mp_world_size"), 1);
    int64_t data_ranks = value_integer(value_get(first.model.root, "dp_world_size"), 1);
    if (!format_check_ranks(loader, folder, count) || !format_check_ranks(loader, folder, data_ranks) ||
        !(catalogs = arena_array(&scratch, (size_t)count, sizeof *catalogs, loader->error)) ||
        !zero_read_slice(&first))
        return false;
    catalogs[0] = catalog;
    for (int64_t index = 1; index < count; index++)
        if (!(catalogs[index] = read_other_slice(&first, (uint64_t)index)))
            return false;

    catalog->may_omit_frozen = true;
    catalog->frozen_dtype = configured_dtype(&first);
    catalog->ranks = (uint64_t)(count * data_ranks);
    catalog->step = value_integer(value_get(first.model.root, "global_steps"), NO_STEP);
    return (first.is_pipeline || count == 1 || zero_join_slices(&first, catalogs, (size_t)count)) &&
           (!zero_is_universal(folder) || zero_read_universal_masters(&first)) &&
           (!first.is_pipeline || zero_merge_tied_layers(&first)) && check_masters(&first) &&
           zero_attach_states(&first) && (catalog->format = describe(&first, (size_t)count));
}

const struct format deepspeed_format = { probe, load, "DeepSpeed's *_model_states.pt", false };

bool deepspeed_read_step(struct file_set *files, const struct folder *tag, int64_t *step, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct torch_file model = { 0 };
    const char *path = zero_any_model_file(tag);
    if (path && !torch_file_open(&model, files, path, &scratch, error))
        return false;
    *step = value_integer(value_get(model.root, "global_steps"), NO_STEP);
    return true;
}
