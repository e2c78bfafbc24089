#include "model/model.h"

#include "base/parallel.h"
#include "container/json.h"
#include "io/path.h"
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
    if (model->base_error.kind)
        return error_hint(error, "The base model cannot be read: %.400s", model->base_error.message);
    if (model->base_folder)
        return error_hint(error, "The base model in %s has no weights. Give --base a folder that has them.",
                          model->base_folder->path);
    return model->base_name &&
           error_hint(
               error,
               "Its base model, %s, is not on this machine. Download it, or name its folder with --base.",
               model->base_name);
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
    if (!transform_fill(catalog, model->base, error))
        return error_prefix(error, "%s", location->shards->path);
    if (catalog->step == NO_STEP)
        catalog->step = find_step(model);
    if (catalog->masters_lost)
        catalog->groups.count = 0;
    return (!catalog->masters_lost ||
            catalog_note(catalog,
                         arena_format(&model->arena, error, "Only the 16-bit weights can be served. %s.",
                                      catalog->masters_lost),
                         error)) &&
           model_choose_config(model, error) && model_settle_names(model, error);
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

static bool add_weights(struct model *model, struct error *error)
{
    const struct ckptfs_options *options = model->options;
    struct precision precision = precision_of(options);
    uint64_t max_shard_bytes = options->max_shard_bytes ? options->max_shard_bytes : DEFAULT_MAX_SHARD_BYTES;
    struct catalog *served = model->served, *grouped;
    bool may_overflow = precision_may_overflow(served, precision);
    if (!transform_precision(served, precision, error) ||
        !weights_add(model->root, "model", served->tensors.items, served->tensors.count, max_shard_bytes,
                     &model->arena, error))
        return false;
    /* Under a mount, finding out later would kill a program that has the file mapped. */
    vector_each (file, &model->root->children)
        if (may_overflow && options->is_served_lazily &&
            !engine_sweep(&model->engine, *file, NULL, NULL, error))
            return error_prefix(error, "%s", model->location.shards->path);
    return options->hides_param_groups || ((grouped = catalog_copy(model->trained, error)) &&
                                           transform_precision(grouped, precision, error) &&
                                           param_groups_add(model->root, grouped, max_shard_bytes, error));
}

static bool add_hidden_folder(struct model *model, struct error *error)
{
    CLEANUP(json_free) cJSON *info = model_describe(model, false, error);
    struct node *hidden = info ? node_add(model->root, ".ckptfs", NODE_FOLDER, &model->arena, error) : NULL;
    if (hidden)
        hidden->is_hidden = true;
    return hidden && node_add_text(hidden, "info.json", json_print(info, true, &model->arena, error),
                                   &model->arena, error);
}

static bool build_folder(struct model *model, struct error *error)
{
    if (!(model->served = catalog_copy(model->trained, error)) ||
        !(model->root = node_add(NULL, "", NODE_FOLDER, &model->arena, error)))
        return false;
    model->root->owner = model;
    if (model->options->names == CKPTFS_NAMES_HUB && !model_give_hub_names(model, error))
        return error_prefix(error, "%s", model->location.shards->path);
    return add_weights(model, error) && add_config(model, error) && model_add_companions(model, error) &&
           add_hidden_folder(model, error);
}

bool model_open(struct model *model, const char *source, const struct ckptfs_options *options,
                struct error *error)
{
    unsigned threads =
        options->threads ? options->threads : (unsigned)min_u64(parallel_processors(), MOST_DEFAULT_THREADS);
    struct locate_request request = { source,        options->tag,        options->key,
                                      options->also, options->also_count, options->is_served_lazily };
    *model = (struct model){ .options = options, .engine = { &cpu_backend, threads } };
    file_set_init(&model->files);
    if (!locate(&request, &model->location, &model->files, &model->arena, error))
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
    json_free(&model->likely_config);
    json_free(&model->config);
    file_set_destroy(&model->files);
    arena_destroy(&model->arena);
}
