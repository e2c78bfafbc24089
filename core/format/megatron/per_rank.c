/* Megatron's format `torch`: one model_optim_rng.pt for each tensor, pipeline and expert rank. */
#include "base/text.h"
#include "container/torch_file.h"
#include "container/torch_tensor.h"
#include "format/megatron/stages.h"

/* What the ranks of one save share, and other runs or steps are unlikely to. */
static const char *const shared_arguments[] = {
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "expert_model_parallel_size",
    "expert_tensor_parallel_size",
    "world_size",
    "num_layers",
    "num_attention_heads",
    "num_query_groups",
    "seed",
    "lr",
    "global_batch_size",
    "consumed_train_samples",
};

struct reader {
    struct rank_grid grid;
    struct settings settings;
    struct stages stages;
    uint64_t virtual_stages;
    bool has_optimizer;
};

static void reader_destroy(struct reader *reader)
{
    settings_destroy(&reader->settings);
    joiner_destroy(&reader->stages.joiner);
}

/* A file has either `model`, or `model0`, `model1` and so on. */
static bool is_model_key(const struct value *key, uint64_t *virtual_stage)
{
    *virtual_stage = 0;
    return text_equals(value_text(key), "model") || text_match(value_text(key), "model#", virtual_stage);
}

static uint64_t count_virtual_stages(const struct value *root)
{
    uint64_t count = 0, stage;
    for (size_t i = 0; i < value_pairs(root); i++)
        count += is_model_key(value_key(root, i), &stage);
    return count;
}

static bool check_is_core(const struct value *root, struct error *error)
{
    double version;
    if (value_is_none(value_get(root, "args")))
        return error_set(error, ERROR_UNSUPPORTED, "has no args, and only those say how the model was cut");
    if (value_get(value_get(root, "model"), "language_model") ||
        value_get(value_get(root, "model0"), "language_model") ||
        !torch_number(value_get(root, "checkpoint_version"), &version) || version < 2) {
        error_set(error, ERROR_UNSUPPORTED,
                  "holds a model from before Megatron-Core, which ckptfs does not read");
        return error_hint(error, "Convert it with Megatron-LM's tools/checkpoint/convert.py, from the loader "
                                 "legacy to the saver core.");
    }
    return count_virtual_stages(root) || error_set(error, ERROR_UNSUPPORTED, "holds no model");
}

static int64_t read_iteration(const struct value *root)
{
    int64_t iteration = value_integer(value_get(root, "iteration"), NO_STEP);
    return iteration < 0 ? NO_STEP : iteration;
}

static bool read_first(void *context, size_t index, const struct torch_file *file, struct error *error)
{
    struct reader *reader = context;
    reader->virtual_stages = count_virtual_stages(file->root);
    reader->has_optimizer = !value_is_none(value_get(file->root, "optimizer"));
    reader->grid.loader->catalog->step = read_iteration(file->root);
    return check_is_core(file->root, error) &&
           settings_from_arguments(&reader->settings, value_get(file->root, "args"),
                                   reader->grid.paths.items[index], error);
}

static bool check_same_save(const struct reader *reader, const struct value *root, struct error *error)
{
    const char *difference = read_iteration(root) != reader->grid.loader->catalog->step ? "iteration" : NULL;
    if (count_virtual_stages(root) != reader->virtual_stages)
        difference = "number of virtual stages";
    for (size_t i = 0; !difference && i < COUNT_OF(shared_arguments); i++)
        if (!settings_agree(&reader->settings, value_get(root, "args"), shared_arguments[i]))
            difference = shared_arguments[i];
    return !difference || error_set(error, ERROR_CORRUPT, "is from another save than %s: its %s differs",
                                    reader->settings.origin, difference);
}

static bool read_rank(void *context, size_t index, const struct torch_file *opened, struct error *error)
{
    struct reader *reader = context;
    struct rank_file *file = &reader->grid.files.items[index];
    const struct value *root = opened->root;
    if (!check_same_save(reader, root, error))
        return false;
    file->writer = value_integer(value_get(value_get(root, "args"), "rank"), -1);
    for (size_t i = 0; i < value_pairs(root); i++) {
        uint64_t stage;
        if (!is_model_key(value_key(root, i), &stage))
            continue;
        if (stage >= reader->virtual_stages || !value_is_dict(value_item(root, i)))
            return error_set(error, ERROR_CORRUPT,
                             "its %s is not the state of one of %" PRIu64 " virtual stages",
                             value_text(value_key(root, i)), reader->virtual_stages);
        if (!stages_add(&reader->stages, file, stage, value_item(root, i)))
            return false;
    }
    return true;
}

static bool read_files(struct reader *reader, struct loader *loader)
{
    struct rank_grid *grid = &reader->grid;
    text_list first = { .items = grid->paths.items, .count = 1 };
    return torch_files_visit(loader->files, &first, read_first, reader, loader->error) &&
           settings_check_layout(&reader->settings, loader->error) &&
           rank_grid_place(grid, &reader->settings) && stages_init(&reader->stages, reader->virtual_stages) &&
           torch_files_visit(loader->files, &grid->paths, read_rank, reader, loader->error) &&
           rank_grid_check_writers(grid, &reader->settings);
}

static bool load(struct loader *loader, const struct folder *folder)
{
    CLEANUP(reader_destroy) struct reader reader = { 0 };
    struct catalog *catalog = loader->catalog;
    reader.stages =
        (struct stages){ .joiner.loader = loader, .grid = &reader.grid, .settings = &reader.settings };
    if (!rank_grid_list(&reader.grid, loader, folder) || !read_files(&reader, loader))
        return false;
    if (!stages_fill_catalog(&reader.stages))
        return error_prefix(loader->error, "%s", folder->path);
    catalog->format = "Megatron per rank";
    catalog->ranks = reader.grid.files.count;
    if (reader.has_optimizer && catalog_main_dtype(catalog) != DTYPE_F32)
        catalog->masters_lost = "Megatron's files per rank do not name their fp32 masters";
    return joiner_check_repeats(&reader.stages.joiner) && megatron_derive_config(&reader.settings, loader);
}

const struct format megatron_ranks_format = { rank_grid_probe, load, "Megatron's mp_rank_* folders", false };
