/* Finds what a checkpoint lacks of a model folder: the config, the tokenizer and the base model. */
#include "model/model.h"

#include "container/json.h"
#include "io/hub_cache.h"
#include "io/path.h"
#include "transform/config.h"
#include "view/companions.h"

#include <string.h>

static bool add_place(struct model *model, const struct folder *folder, struct error *error)
{
    return folder && vector_push(&model->arena, &model->places, ((struct place){ .folder = folder }), error);
}

static const struct folder *open_resolved(struct model *model, const char *path, struct error *error)
{
    path = path_resolve(path, &model->arena, error);
    return path ? folder_open(path, &model->arena, error) : NULL;
}

/* A folder, a file in one, or a name in the Hugging Face cache. */
static const struct folder *open_given(struct model *model, const char *option, const char *given,
                                       struct error *error)
{
    struct stat status;
    const char *path = given;
    if (stat(given, &status) != 0)
        path = hub_cache_find(given, &model->arena);
    else if (!S_ISDIR(status.st_mode))
        path = strchr(given, '/') ? path_parent(given, &model->arena, error) : ".";
    if (path)
        return open_resolved(model, path, error);
    error_set(error, ERROR_SYSTEM, "%s %s: is neither a folder nor a model in the Hugging Face cache", option,
              given);
    error_hint(error, "ckptfs downloads nothing. Check the path, or run `hf download %s` first.", given);
    return NULL;
}

static const char *find_base_name(struct model *model)
{
    static const char *const records[][2] = { { "adapter_config.json", "base_model_name_or_path" },
                                              { "config.json", "_name_or_path" } };
    struct error ignored; /* whoever needs the file reports what is wrong with it */
    for (size_t i = 0; i < COUNT_OF(records); i++)
        vector_each (place, &model->places) {
            const char *path = folder_file(place->folder, records[i][0]);
            CLEANUP(json_free) cJSON *settings = path ? json_load(&model->files, path, &ignored) : NULL;
            const char *name = json_text(settings, records[i][1]);
            if (name && *name)
                return arena_string(&model->arena, name, strlen(name), &ignored);
        }
    return NULL;
}

/* A relative path is as the trainer saw it, and it most likely ran here or just above the run. */
static const struct folder *open_named_base(struct model *model, const char *name, const char *run)
{
    struct error ignored;
    const char *paths[] = { name,
                            *name == '/' ? NULL
                                         : arena_format(&model->arena, &ignored, "%s/../%s", run, name),
                            hub_cache_find(name, &model->arena) };
    for (size_t i = 0; i < COUNT_OF(paths); i++) {
        const struct folder *folder = paths[i] ? open_resolved(model, paths[i], &ignored) : NULL;
        if (folder_file(folder, "config.json"))
            return folder;
    }
    return NULL;
}

bool model_find_places(struct model *model, struct error *error)
{
    const struct location *location = &model->location;
    for (size_t i = location->trail.count; i-- > 0;) {
        const struct folder *folder = location->trail.items[i];
        if (!add_place(model, folder, error) ||
            (folder_subfolder(folder, "huggingface") &&
             !add_place(model, folder_open_relative(folder, "huggingface", &model->arena, error), error)))
            return false;
    }
    model->base_name = find_base_name(model);
    if (model->options->base &&
        !add_place(model, model->base_folder = open_given(model, "--base", model->options->base, error),
                   error))
        return false;

    struct error ignored; /* the folder above may be one that we can pass through but not list */
    const char *run_path = path_parent(location->trail.items[0]->path, &model->arena, error);
    const struct folder *run = run_path ? folder_open(run_path, &model->arena, &ignored) : NULL;
    if (!run_path || (run && !add_place(model, run, error)))
        return false;
    if (!model->base_folder && model->base_name &&
        (model->base_folder = open_named_base(model, model->base_name, run_path)))
        return add_place(model, model->base_folder, error);
    return true;
}

/* Leaves the config in the model if it is this model's. If not, fails with the reason. */
static bool try_config(struct model *model, const struct folder *folder, const char *path,
                       struct error *error)
{
    CLEANUP(json_free) cJSON *config = json_load(&model->files, path, error);
    if (!config)
        return false;
    if (!json_get(config, "model_type") && !json_get(config, "architectures") &&
        !json_get(config, "auto_map"))
        return error_set(error, ERROR_UNSUPPORTED, "%s: is not the config of a transformers model", path);
    if (!config_reconcile(config, model->trained, error))
        return error_prefix(error, "%s: does not fit the tensors", path);
    model->config = config;
    model->config_folder = folder;
    model->config_origin = path;
    config = NULL;
    return true;
}

static bool use_given_config(struct model *model, const char *given, struct error *error)
{
    const struct folder *folder = open_given(model, "--config", given, error);
    const char *path = folder_file(folder, path_name(given));
    if (folder && (!path || path_is_folder(given)) && !(path = folder_file(folder, "config.json")))
        return error_set(error, ERROR_SYSTEM, "--config %s: has no config.json", given);
    return folder && try_config(model, folder, path, error);
}

static bool may_have_lost_rank(const struct model *model, struct error *error)
{
    if (!model->trained->has_guessed_shapes || error->kind != ERROR_CORRUPT)
        return false;
    error->kind = ERROR_INCOMPLETE;
    error_hint(
        error,
        "These files record no whole shapes, so the last rank's may be missing. Check that all were copied.");
    return true;
}

bool model_choose_config(struct model *model, struct error *error)
{
    struct catalog *catalog = model->trained;
    if (model->options->config)
        return use_given_config(model, model->options->config, error);
    vector_each (place, &model->places) {
        const char *path = folder_file(place->folder, "config.json");
        if (!path || !path_is_safe_to_serve(path))
            continue;
        if (try_config(model, place->folder, path, error))
            return true;
        place->is_another_model = place->folder != model->base_folder &&
                                  !path_is_within(place->folder->path, model->location.trail.items[0]->path);
        if (may_have_lost_rank(model, error) ||
            !catalog_note(catalog, arena_format(&model->arena, error, "Not used: %s.", error->message),
                          error))
            return false;
    }
    return catalog_note(catalog,
                        "There is no config.json. To load the folder as a model, give --base the model that "
                        "training started from, or --config.",
                        error) &&
           (!catalog->has_guessed_shapes ||
            catalog_note(
                catalog,
                "These files record no whole shapes, so only a config would show a missing last rank.",
                error));
}

static const struct folder *find_companions(const struct model *model, enum companion_set set)
{
    vector_each (place, &model->places)
        if (!place->is_another_model && companions_found(place->folder, set))
            return place->folder;
    return companions_found(model->config_folder, set) ? model->config_folder : NULL;
}

bool model_add_companions(struct model *model, struct error *error)
{
    struct companions companions = { model->root, &model->files, &model->served->notes, &model->arena,
                                     error };
    const char *given = model->options->tokenizer;
    const struct folder *tokenizer =
        given ? open_given(model, "--tokenizer", given, error) : find_companions(model, COMPANIONS_TOKENIZER);
    if (given && !companions_found(tokenizer, COMPANIONS_TOKENIZER))
        return tokenizer && error_set(error, ERROR_SYSTEM, "--tokenizer %s: has no tokenizer's files", given);
    model->tokenizer_origin = tokenizer ? tokenizer->path : NULL;

    const struct folder *folders[] = { [COMPANIONS_TOKENIZER] = tokenizer,
                                       [COMPANIONS_PROCESSOR] = find_companions(model, COMPANIONS_PROCESSOR),
                                       [COMPANIONS_GENERATION] =
                                           find_companions(model, COMPANIONS_GENERATION) };
    for (enum companion_set set = 0; set < COUNT_OF(folders); set++)
        if (folders[set] && !companions_add(&companions, folders[set], set))
            return false;
    /* Trainer does not always copy a remote-code model's files, and then the base has them. */
    return companions_add_code(&companions, model->config_folder, model->config) &&
           companions_add_code(&companions, model->base_folder, model->config);
}
