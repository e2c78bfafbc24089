/* Finds what a checkpoint lacks of a model folder: the config, the tokenizer and the base model. */
#include "model/model.h"

#include "base/text.h"
#include "container/json.h"
#include "format/derived_config.h"
#include "io/hub_cache.h"
#include "io/path.h"
#include "model/native_config.h"
#include "transform/config.h"
#include "transform/native_names.h"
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

static bool has_tokenizer(const struct folder *folder)
{
    return companions_found(folder, COMPANIONS_TOKENIZER);
}

/* A model's folder that the checkpoint's own files name, or NULL. A relative path is as the trainer saw it,
 * and it most likely ran here or just above the run. */
static const struct folder *open_named(struct model *model, const char *name,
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

static bool add_named_base(struct model *model, struct error *error)
{
    if (model->base_folder || !(model->base_folder = open_named(model, model->base_name, has_config)))
        return true;
    return add_place(model, model->base_folder, error);
}

static bool add_own_places(struct model *model, const struct folder *folder, struct error *error)
{
    static const char *const subfolders[] = { "huggingface", "tokenizer" };
    if (!add_place(model, folder, error))
        return false;
    for (size_t i = 0; i < COUNT_OF(subfolders); i++)
        if (folder_subfolder(folder, subfolders[i]) &&
            !add_place(model, folder_open_relative(folder, subfolders[i], &model->arena, error), error))
            return false;
    return true;
}

static cJSON *load_config(struct model *model, const char *path, struct error *error)
{
    cJSON *config = json_load(&model->files, path, error);
    if (!config || json_get(config, "model_type") || json_get(config, "architectures") ||
        json_get(config, "auto_map"))
        return config;
    json_free(&config);
    return error_null(error, ERROR_UNSUPPORTED, "%s: is not the config of a transformers model", path);
}

static const char *config_path(const struct place *place)
{
    const char *path = folder_file(place->folder, "config.json");
    return path && path_is_safe_to_serve(path) ? path : NULL;
}

static cJSON *load_found_config(struct model *model, const char *path, struct error *error)
{
    return path && file_open_to_serve(&model->files, path, error) ? load_config(model, path, error) : NULL;
}

static const char *find_given_config(struct model *model, const struct folder **folder, struct error *error)
{
    const char *given = model->options->config;
    if (!(*folder = open_given(model, "--config", given, error)))
        return NULL;
    const char *path = path_is_folder(given) ? NULL : folder_file(*folder, path_name(given));
    if (!path && !(path = folder_file(*folder, "config.json")))
        return error_null(error, ERROR_SYSTEM, "--config %s: has no config.json", given);
    return path;
}

static bool load_likely_config(struct model *model, struct error *error)
{
    struct error ignored; /* model_choose_config reports what is wrong with one that was only found */
    const struct folder *folder;
    if (model->options->config) {
        const char *path = find_given_config(model, &folder, error);
        return path && ((model->likely_config = load_config(model, path, error)) ||
                        error_hint(error, "Correct the file, or give --config another."));
    }
    vector_each (place, &model->places)
        if (!model->likely_config)
            model->likely_config = load_found_config(model, config_path(place), &ignored);
    return true;
}

bool model_find_places(struct model *model, struct error *error)
{
    const struct location *location = &model->location;
    for (size_t i = location->trail.count; i-- > 0;)
        if (!add_own_places(model, location->trail.items[i], error))
            return false;
    model->base_name = find_base_name(model);
    if (model->options->base &&
        !add_place(model, model->base_folder = open_given(model, "--base", model->options->base, error),
                   error))
        return false;

    struct error ignored; /* the folder above may be one that we can pass through but not list */
    const char *run_path = path_parent(location->trail.items[0]->path, &model->arena, error);
    const struct folder *run = run_path ? folder_open(run_path, &model->arena, &ignored) : NULL;
    return run_path && (!run || add_place(model, run, error)) && add_named_base(model, error) &&
           load_likely_config(model, error);
}

struct config_search {
    struct model *model;
    const cJSON *derived;
    const struct folder *tokenizer; /* that the records name; its config may be of any model */
    struct error first_misfit;
    bool has_met_unknown_class; /* in a config that is meant to be this model's */
};

/* Megatron's records name a base and a tokenizer too, but only its reader can see them. */
static bool add_recorded_places(struct config_search *search, struct error *error)
{
    struct model *model = search->model;
    const cJSON *derived = search->derived;
    const char *base = cJSON_GetStringValue(derived_config_fact(derived, FACT_BASE_MODEL));
    if (base && !model->base_name &&
        (!(model->base_name = arena_string(&model->arena, base, strlen(base), error)) ||
         !add_named_base(model, error)))
        return false;
    const char *name = cJSON_GetStringValue(derived_config_fact(derived, FACT_TOKENIZER));
    if (text_match(name, "*/*.model", NULL) && !(name = path_parent(name, &model->arena, error)))
        return false;
    search->tokenizer = open_named(model, name, has_tokenizer);
    return !search->tokenizer || add_place(model, search->tokenizer, error);
}

/* Leaves the config in the model if it is this model's. If not, fails with the reason. */
static bool try_config(struct config_search *search, const struct folder *folder, const char *path,
                       struct error *error)
{
    struct model *model = search->model;
    CLEANUP(json_free)
    cJSON *config =
        model->options->config ? load_config(model, path, error) : load_found_config(model, path, error);
    if (!config)
        return false;
    search->has_met_unknown_class |= !decoder_is_known(config) && folder != search->tokenizer;
    if (!(native_family_of(model->trained, config)
              ? native_config_reconcile(model, config, search->derived, error)
              : config_reconcile(config, model->trained, error)))
        return error_prefix(error, "%s: does not fit the tensors", path);
    model->config = config;
    model->config_folder = folder;
    model->config_origin = path;
    config = NULL;
    return true;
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

static bool try_places(struct config_search *search, struct error *error)
{
    struct model *model = search->model;
    vector_each (place, &model->places) {
        const char *path = config_path(place);
        if (!path)
            continue;
        if (try_config(search, place->folder, path, error))
            return true;
        if (!search->first_misfit.kind)
            search->first_misfit = *error;
        place->is_another_model = place->folder != model->base_folder && place->folder != search->tokenizer &&
                                  !path_is_within(place->folder->path, model->location.trail.items[0]->path);
        if (may_have_lost_rank(model, error) ||
            !catalog_note(model->trained, arena_format(&model->arena, error, "Not used: %s.", error->message),
                          error))
            return false;
    }
    return true;
}

/* For a checkpoint whose names only a config can translate, when none of those found will do. */
static bool fall_back_on_records(struct config_search *search, struct error *error)
{
    struct model *model = search->model;
    struct catalog *catalog = model->trained;
    bool is_megatron = native_family_of(catalog, NULL) == &megatron_family;
    bool has_records = decoder_is_known(search->derived);
    if (is_megatron && search->has_met_unknown_class &&
        (!has_records || derived_config_fact(search->derived, FACT_LACKS)))
        return derived_config_give_up(catalog, "ckptfs has no table of names for its architecture", error);
    if (has_records && native_config_use_derived(model, search->derived, error))
        return true;
    if (has_records && is_megatron)
        return derived_config_give_up(catalog, error->message, error);
    if (has_records)
        error_prefix(error, "%s: does not fit the tensors", catalog->derived_config_origin);
    else if (search->first_misfit.kind)
        *error = search->first_misfit;
    else
        return true;
    return model->options->names != CKPTFS_NAMES_HUB;
}

static bool note_no_config(struct catalog *catalog, struct error *error)
{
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

static bool search_config(struct config_search *search, struct error *error)
{
    struct model *model = search->model;
    struct catalog *catalog = model->trained;
    if (model->options->config) {
        const struct folder *folder;
        const char *path = find_given_config(model, &folder, error);
        return path && (try_config(search, folder, path, error) ||
                        error_hint(error, "Give --config this model's own, or leave it out."));
    }
    if (!try_places(search, error) ||
        (!model->config && native_family_of(catalog, NULL) && !fall_back_on_records(search, error)))
        return false;
    return model->config || catalog->is_untranslated || note_no_config(catalog, error);
}

static const struct folder *find_companions(const struct model *model, enum companion_set set)
{
    vector_each (place, &model->places)
        if (!place->is_another_model && companions_found(place->folder, set))
            return place->folder;
    return companions_found(model->config_folder, set) ? model->config_folder : NULL;
}

static const struct folder *find_tokenizer(struct model *model, struct error *error)
{
    const char *given = model->options->tokenizer;
    return given ? open_given(model, "--tokenizer", given, error)
                 : find_companions(model, COMPANIONS_TOKENIZER);
}

bool model_choose_config(struct model *model, struct error *error)
{
    CLEANUP(json_free) cJSON *derived = derived_config_parse(model->trained, error);
    struct config_search search = { .model = model, .derived = derived };
    if (!derived || !add_recorded_places(&search, error))
        return false;
    /* Beside a config, names that are not the Hub's would load as random weights, with only a warning. */
    if (model->trained->is_untranslated)
        return !model->options->config || catalog_note(model->trained, "--config is not used.", error);
    struct error ignored; /* model_add_companions reports a tokenizer that is not there */
    return search_config(&search, error) &&
           native_config_keep_tokens(model, find_tokenizer(model, &ignored), error);
}

/* A checkpoint could otherwise name any folder as its base, and any Python file there as its code. */
static bool may_take_code_from_base(struct model *model)
{
    struct error ignored;
    if (model->options->base || !json_get(model->config, "auto_map"))
        return true;
    CLEANUP(json_free)
    cJSON *own = load_found_config(model, folder_file(model->base_folder, "config.json"), &ignored);
    return json_get(own, "auto_map") != NULL;
}

bool model_add_companions(struct model *model, struct error *error)
{
    struct companions companions = { model->companions, &model->files, &model->named->notes, &model->arena,
                                     error };
    const char *given = model->options->tokenizer;
    const struct folder *tokenizer = find_tokenizer(model, error);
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
           (!may_take_code_from_base(model) ||
            companions_add_code(&companions, model->base_folder, model->config));
}
