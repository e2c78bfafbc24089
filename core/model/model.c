#include "model/model.h"

#include "base/parallel.h"
#include "container/json.h"
#include "format/run.h"
#include "io/path.h"
#include "model/adaptation.h"
#include "model/average.h"
#include "model/places.h"
#include "model/views.h"

#include <string.h>

/* Each has a buffer of its own, and more would only wait for memory or the disk. */
enum { MOST_DEFAULT_THREADS = 16 };

static struct catalog *read_catalog(struct model *model, const struct format *format,
                                    const struct folder *folder, const char *key, struct error *error)
{
    struct loader loader = { .catalog = catalog_new(&model->arena, error),
                             .arena = &model->arena,
                             .error = error,
                             .files = &model->files,
                             .read = cpu_read,
                             .key = key,
                             .base = model->base,
                             .config = model->likely_config,
                             .keeps_evidence = model->options->keeps_evidence,
                             .wants_state = model_needs_state(model) && !model->options->average };
    if (!loader.catalog || !format->load(&loader, folder))
        return NULL;
    if (key && !loader.has_used_key)
        return error_null(error, ERROR_UNSUPPORTED, "%s: holds one model, and has no key %s", folder->path,
                          key);
    if (transform_unwrap(loader.catalog, error) &&
        transform_check_repeats(loader.catalog, &model->files, error))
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

bool model_explain_base(const struct model *model, struct error *error)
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
        path ? json_load(&model->files, path, &ignored) : json_copy(model->likely_config, &ignored);
    struct base_model base = { model->base, config };
    return model->adapter ? model_fill_adapted(model, &base, error)
                          : transform_fill(model->trained, &base, error);
}

bool model_complete(struct model *model, struct error *error)
{
    if (!fill_from_base(model, error))
        return error_prefix(error, "%s", model->location.shards->path);
    if (model->adapter && model->options->names == CKPTFS_NAMES_HUB)
        return model_merge_adapter(model, error);
    return model_choose_config(model, error) && model_settle_names(model, error);
}

bool model_start(struct model *model, const struct ckptfs_options *options, struct error *error)
{
    unsigned threads =
        options->threads ? options->threads : (unsigned)min_u64(parallel_processors(), MOST_DEFAULT_THREADS);
    *model = (struct model){ .options = options, .views_lock = PTHREAD_MUTEX_INITIALIZER };
    file_set_init(&model->files);
    struct engine_settings settings = { threads, (enum engine_device)options->device, options->cuda_index,
                                        options->gpu_memory_bytes };
    bool is_started = engine_start(&model->engine, &settings, error);
    model->engine.on_progress = options->on_progress;
    model->engine.progress_context = options->progress_context;
    return is_started;
}

bool model_read(struct model *model, const char *source, const char *tag, struct error *error)
{
    const struct ckptfs_options *options = model->options;
    struct locate_request request = {
        source, tag, options->key, options->also, options->also_count, options->is_served_lazily
    };
    if (!locate(&request, &model->location, &model->files, &model->arena, error))
        return false;
    return !model->location.format || (places_find(model, error) && model_load_likely_config(model, error) &&
                                       (read_trained(model, error) || model_explain_base(model, error)));
}

static bool run_stages(struct model *model, const char *source, const struct ckptfs_options *options,
                       struct error *error)
{
    if (!model_start(model, options, error) ||
        !(options->average ? average_read(model, source, error)
                           : model_read(model, source, options->tag, error)))
        return false;
    if (!model->trained)
        return true;
    if (!model_build_views(model, error))
        return model_explain_base(model, error);
    model->readable = model->files.readable;
    model->modified = model->files.newest;
    for (size_t i = 0; i < model->earlier_count; i++)
        model->readable &= model->earlier[i].files.readable;
    for (size_t i = 0; options->is_served_lazily && i <= model->earlier_count; i++)
        file_set_watch(i < model->earlier_count ? &model->earlier[i].files : &model->files);
    return true;
}

bool model_open(struct model *model, const char *source, const struct ckptfs_options *options,
                struct error *error)
{
    struct fault_watch watch;
    fault_watch_start(&watch);
    bool is_open = fault_watch_end(&watch, run_stages(model, source, options, error), error);
    if (watch.fault.kind) /* verify takes the catalog even of a model that did not open */
        model->trained = model->as_saved = NULL;
    return is_open;
}

void model_close(struct model *model)
{
    engine_stop(&model->engine);
    for (size_t i = 0; i < model->earlier_count; i++)
        model_close(&model->earlier[i]);
    json_free(&model->likely_config);
    json_free(&model->config);
    if (model->adapter)
        json_free(&model->adapter->settings);
    file_set_destroy(&model->files);
    arena_destroy(&model->arena);
}
