#include "model/model.h"

#include "base/parallel.h"
#include "container/json.h"
#include "io/path.h"
#include "model/adaptation.h"
#include "transform/config.h"
#include "transform/transform.h"
#include "view/weights.h"

#include <string.h>

/* Each has a buffer of its own, and more would only wait for memory or the disk. */
enum { MOST_DEFAULT_THREADS = 16 };
#define DEFAULT_MAX_SHARD_BYTES UINT64_C(50000000000)

static struct catalog *read_catalog(struct model *model, const struct format *format,
                                    const struct folder *folder, const char *key, struct error *error)
{
    struct loader loader = { .catalog = catalog_new(&model->arena, error),
                             .arena = &model->arena,
                             .error = error,
                             .files = &model->files,
                             .read = model->engine.backend->run,
                             .key = key,
                             .base = model->base,
                             .config = model->likely_config };
    if (!loader.catalog || !format->load(&loader, folder))
        return NULL;
    if (key && !loader.has_used_key)
        return error_null(error, ERROR_UNSUPPORTED, "%s: holds one model, and has no key %s", folder->path,
                          key);
    if (transform_unwrap(loader.catalog, error))
        return loader.catalog;
    error_prefix(error, "%s", folder->path);
    return NULL;
}

/* Most checkpoints need nothing of the base's weights, so a fault in those waits until one does. */
static void read_base(struct model *model)
{
    const struct folder *folder = model->base_folder;
    if (folder && hub_format.probe(folder))
        model->base = read_catalog(model, &hub_format, folder, NULL, &model->base_error);
}

static bool explain_missing_base(const struct model *model, struct error *error)
{
    if (!strstr(error->hint, "--base") || model->base)
        return false;
    const char *other_way = model->adapter ? "\n" ADAPTER_VIEW_HINT : "";
    if (model->base_error.kind)
        return error_hint(error, "The base model cannot be read: %.400s%s", model->base_error.message,
                          other_way);
    if (model->base_folder)
        return error_hint(error, "The base model in %s has no weights. Give --base a folder that has them.%s",
                          model->base_folder->path, other_way);
    return model->base_name &&
           error_hint(
               error,
               "Its base model, %s, is not on this machine. Download it, or name its folder with --base.%s",
               model->base_name, other_way);
}

/* The step is only for show, so a damaged file is passed over. */
static int64_t find_step(struct model *model)
{
    const struct folder *folder = model->location.trail.items[0];
    const char *path = folder_file(folder, "trainer_state.json");
    struct error ignored;
    CLEANUP(json_free) cJSON *state = path ? json_load(&model->files, path, &ignored) : NULL;
    uint64_t step;
    bool is_numbered = run_checkpoint_step(
        &(struct folder_entry){ .name = path_name(folder->path), .is_folder = true }, &step);
    return json_integer(json_get(state, "global_step"),
                        is_numbered && step <= INT64_MAX ? (int64_t)step : NO_STEP);
}

static bool read_trained(struct model *model, struct error *error)
{
    const struct location *location = &model->location;
    read_base(model);
    struct catalog *catalog = read_catalog(model, location->format, location->shards,
                                           location->has_used_key ? NULL : model->options->key, error);
    if (!(model->trained = catalog))
        return false;
    if (catalog->step == NO_STEP)
        catalog->step = find_step(model);
    if (catalog->masters_lost)
        catalog->groups.count = 0;
    return (!catalog->masters_lost ||
            catalog_note(catalog,
                         arena_format(&model->arena, error, "Only the 16-bit weights can be served. %s.",
                                      catalog->masters_lost),
                         error)) &&
           (model_find_adapter(model, error) || error_prefix(error, "%s", location->shards->path));
}

static bool fill_from_base(struct model *model, struct error *error)
{
    struct error ignored; /* without its config, the base's names are taken as they are */
    const char *path = model->base ? folder_file(model->base_folder, "config.json") : NULL;
    CLEANUP(json_free)
    cJSON *config =
        path ? json_load(&model->files, path, &ignored) : cJSON_Duplicate(model->likely_config, true);
    struct base_model base = { model->base, config };
    return model->adapter ? model_fill_adapted(model, &base, error)
                          : transform_fill(model->trained, &base, error);
}

static bool complete_model(struct model *model, struct error *error)
{
    if (!fill_from_base(model, error))
        return error_prefix(error, "%s", model->location.shards->path);
    if (model->adapter && model->options->names == CKPTFS_NAMES_HUB)
        return model_merge_adapter(model, error);
    return model_choose_config(model, error) && model_settle_names(model, error);
}

static struct precision precision_of(const struct ckptfs_options *options)
{
    static const struct precision precisions[] = {
        [CKPTFS_DTYPE_AUTO] = { PRECISION_WORKING, DTYPE_NONE },
        [CKPTFS_DTYPE_MASTER] = { PRECISION_MASTER, DTYPE_NONE },
        [CKPTFS_DTYPE_FP32] = { PRECISION_FIXED, DTYPE_F32 },
        [CKPTFS_DTYPE_BF16] = { PRECISION_FIXED, DTYPE_BF16 },
        [CKPTFS_DTYPE_FP16] = { PRECISION_FIXED, DTYPE_F16 },
    };
    return precisions[options->dtype];
}

static bool add_config(struct model *model, struct error *error)
{
    return !model->config ||
           (config_finish(model->config, model->served, model->options->dtype == CKPTFS_DTYPE_MASTER,
                          error) &&
            node_add_text(model->root, "config.json", json_print(model->config, true, &model->arena, error),
                          &model->arena, error));
}

/* Under a mount, finding out later would kill a program that has the file mapped. */
static bool seek_overflow(struct model *model, struct error *error)
{
    vector_each (file, &model->root->children)
        if (model->options->is_served_lazily && !engine_sweep(&model->engine, *file, NULL, NULL, error))
            return error_prefix(error, "%s", model->location.shards->path);
    return true;
}

static bool add_weights(struct model *model, struct error *error)
{
    const struct ckptfs_options *options = model->options;
    struct precision precision = precision_of(options);
    uint64_t max_shard_bytes = options->max_shard_bytes ? options->max_shard_bytes : DEFAULT_MAX_SHARD_BYTES;
    struct catalog *served = model->served, *grouped;
    bool may_overflow = precision_may_overflow(served, precision);
    if (!transform_precision(served, precision, error) ||
        !weights_add(model->root, "model", served->tensors.items, served->tensors.count, max_shard_bytes,
                     &model->arena, error) ||
        (may_overflow && !seek_overflow(model, error)))
        return false;
    return options->hides_param_groups || ((grouped = catalog_copy(model->trained, error)) &&
                                           transform_precision(grouped, precision, error) &&
                                           param_groups_add(model->root, grouped, max_shard_bytes, error));
}

/* Where the files do not determine the view, it is left empty, and a note says why. */
static bool try_adapter_view(struct model *model, adapter_view *view, struct error *error)
{
    struct error reason = { 0 };
    if (!model->adapter || model_plan_adapter_view(model, precision_of(model->options), view, &reason))
        return true;
    view->count = 0;
    return catalog_note(model->served,
                        arena_format(&model->arena, error, "There is no .ckptfs/adapter: %s. %s",
                                     reason.message, reason.hint),
                        error);
}

/* It is the root's last child, so that a listing can stop at it. */
static bool add_hidden_folder(struct model *model, const adapter_view *adapter, struct error *error)
{
    struct arena *arena = &model->arena;
    CLEANUP(json_free) cJSON *info = model_describe(model, false, error);
    struct node *hidden = info ? node_add(model->root, ".ckptfs", NODE_FOLDER, arena, error) : NULL, *folder;
    if (!hidden)
        return false;
    hidden->is_hidden = true;
    return node_add_text(hidden, "info.json", json_print(info, true, arena, error), arena, error) &&
           (!adapter->count || ((folder = node_add(hidden, "adapter", NODE_FOLDER, arena, error)) &&
                                adapter_view_add(adapter, folder, arena, error)));
}

static bool build_model_folder(struct model *model, struct error *error)
{
    adapter_view adapter = { 0 };
    if (!complete_model(model, error) ||
        !(model->served = catalog_copy(model->merged ? model->merged : model->trained, error)))
        return false;
    if (model->options->names == CKPTFS_NAMES_HUB && !model_give_hub_names(model, error))
        return error_prefix(error, "%s", model->location.shards->path);
    return add_weights(model, error) && add_config(model, error) && model_add_companions(model, error) &&
           try_adapter_view(model, &adapter, error) && add_hidden_folder(model, &adapter, error);
}

static bool build_adapter_folder(struct model *model, struct error *error)
{
    adapter_view adapter = { 0 };
    struct precision precision = precision_of(model->options);
    if (!model_plan_adapter_view(model, precision, &adapter, error) || !adapter.count)
        return error_prefix(error, "%s", model->location.shards->path);
    model->served = adapter.items[0].tensors;
    return adapter_view_add(&adapter, model->root, &model->arena, error) &&
           (precision.fixed != DTYPE_F16 || seek_overflow(model, error)) &&
           model_add_companions(model, error) && add_hidden_folder(model, &adapter, error);
}

static bool build_folder(struct model *model, struct error *error)
{
    if (!(model->root = node_add(NULL, "", NODE_FOLDER, &model->arena, error)))
        return false;
    model->root->owner = model;
    return model->options->view == CKPTFS_VIEW_ADAPTER ? build_adapter_folder(model, error)
                                                       : build_model_folder(model, error);
}

bool model_open(struct model *model, const char *source, const struct ckptfs_options *options,
                struct error *error)
{
    unsigned threads =
        options->threads ? options->threads : (unsigned)min_u64(parallel_processors(), MOST_DEFAULT_THREADS);
    struct locate_request request = { source,        options->tag,        options->key,
                                      options->also, options->also_count, options->is_served_lazily };
    *model = (struct model){ .options = options };
    file_set_init(&model->files);
    if (!engine_start(&model->engine, &cpu_backend, threads, error) ||
        !locate(&request, &model->location, &model->files, &model->arena, error))
        return false;
    if (!model->location.format)
        return true;
    if (!model_find_places(model, error))
        return false;
    if (!read_trained(model, error) || !build_folder(model, error))
        return explain_missing_base(model, error);
    model->readable = model->files.readable;
    model->modified = model->files.newest;
    return true;
}

void model_close(struct model *model)
{
    engine_stop(&model->engine);
    json_free(&model->likely_config);
    json_free(&model->config);
    if (model->adapter)
        json_free(&model->adapter->settings);
    file_set_destroy(&model->files);
    arena_destroy(&model->arena);
}
