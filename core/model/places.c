#include "model/places.h"

#include "base/text.h"
#include "container/json.h"
#include "io/hub_cache.h"
#include "io/path.h"

#include <string.h>

bool places_add(struct model *model, const struct folder *folder, struct error *error)
{
    return folder && vector_push(&model->arena, &model->places, ((struct place){ .folder = folder }), error);
}

static const struct folder *open_resolved(struct model *model, const char *path, struct error *error)
{
    path = path_resolve(path, &model->arena, error);
    return path ? folder_open(path, &model->arena, error) : NULL;
}

const struct folder *places_open_given(struct model *model, const char *option, const char *given,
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

static const char *read_name(struct model *model, const char *path, const char *key)
{
    struct error ignored; /* whoever needs the file reports what is wrong with it */
    CLEANUP(json_free) cJSON *settings = path ? json_load(&model->files, path, &ignored) : NULL;
    const char *name = json_text(settings, key);
    return name && *name ? arena_string(&model->arena, name, strlen(name), &ignored) : NULL;
}

static const char *read_adapter_base(struct model *model, const char *path)
{
    struct error ignored;
    if (path && path_is_folder(path))
        path = path_join(path, "adapter_config.json", &model->arena, &ignored);
    return read_name(model, path, "base_model_name_or_path");
}

static const char *find_base_name(struct model *model)
{
    const char *name = read_adapter_base(model, model->options->adapter_config);
    vector_each (place, &model->places) {
        name = name ? name : read_adapter_base(model, folder_file(place->folder, "adapter_config.json"));
        name = name ? name : read_adapter_base(model, folder_subfolder(place->folder, "lora_adapter"));
    }
    vector_each (place, &model->places)
        name = name ? name : read_name(model, folder_file(place->folder, "config.json"), "_name_or_path");
    return name;
}

static bool has_config(const struct folder *folder)
{
    return folder_file(folder, "config.json") != NULL;
}

/* A relative path is as the trainer saw it, and it most likely ran here or just above the run. */
const struct folder *places_open_named(struct model *model, const char *name,
                                       bool (*is_wanted)(const struct folder *))
{
    struct error ignored;
    const char *checkpoint = model->location.trail.items[0]->path;
    if (!name || !*name)
        return NULL;
    const char *paths[] = {
        name, *name == '/' ? NULL : arena_format(&model->arena, &ignored, "%s/../../%s", checkpoint, name),
        hub_cache_find(name, &model->arena)
    };
    for (size_t i = 0; i < COUNT_OF(paths); i++) {
        const struct folder *folder = paths[i] ? open_resolved(model, paths[i], &ignored) : NULL;
        if (folder && is_wanted(folder) && path_is_model_folder(folder->path))
            return folder;
    }
    return NULL;
}

bool places_add_named_base(struct model *model, struct error *error)
{
    if (model->base_folder || !(model->base_folder = places_open_named(model, model->base_name, has_config)))
        return true;
    return places_add(model, model->base_folder, error);
}

static bool add_own_places(struct model *model, const struct folder *folder, struct error *error)
{
    static const char *const subfolders[] = { "huggingface", "tokenizer" };
    if (!places_add(model, folder, error))
        return false;
    for (size_t i = 0; i < COUNT_OF(subfolders); i++)
        if (folder_subfolder(folder, subfolders[i]) &&
            !places_add(model, folder_open_relative(folder, subfolders[i], &model->arena, error), error))
            return false;
    return true;
}

bool places_find(struct model *model, struct error *error)
{
    const struct location *location = &model->location;
    for (size_t i = location->trail.count; i-- > 0;)
        if (!add_own_places(model, location->trail.items[i], error))
            return false;
    model->base_name = find_base_name(model);
    if (model->options->base &&
        !places_add(model,
                    model->base_folder = places_open_given(model, "--base", model->options->base, error),
                    error))
        return false;

    struct error ignored; /* the folder above may be one that we can pass through but not list */
    const char *run_path = path_parent(location->trail.items[0]->path, &model->arena, error);
    const struct folder *run = run_path ? folder_open(run_path, &model->arena, &ignored) : NULL;
    return run_path && (!run || places_add(model, run, error)) && places_add_named_base(model, error);
}

const struct folder *places_find_companions(const struct model *model, enum companion_set set)
{
    vector_each (place, &model->places)
        if (!place->is_another_model && companions_found(place->folder, set))
            return place->folder;
    return companions_found(model->config_folder, set) ? model->config_folder : NULL;
}

const struct folder *places_find_tokenizer(struct model *model, struct error *error)
{
    const char *given = model->options->tokenizer;
    return given ? places_open_given(model, "--tokenizer", given, error)
                 : places_find_companions(model, COMPANIONS_TOKENIZER);
}
