/* Chooses config.json: the first in the order of search that fits the tensors. */
#include "model/places.h"

#include "base/text.h"
#include "container/json.h"
#include "format/derived_config.h"
#include "io/path.h"
#include "model/native_config.h"
#include "transform/config.h"
#include "transform/native_names.h"

#include <string.h>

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

cJSON *model_load_found_config(struct model *model, const char *path, struct error *error)
{
    return path && file_open_to_serve(&model->files, path, error) ? load_config(model, path, error) : NULL;
}

static const char *find_given_config(struct model *model, const struct folder **folder, struct error *error)
{
    const char *given = model->options->config;
    if (!(*folder = places_open_given(model, "--config", given, error)))
        return NULL;
    const char *path = path_is_folder(given) ? NULL : folder_file(*folder, path_name(given));
    if (!path && !(path = folder_file(*folder, "config.json")))
        return error_null(error, ERROR_SYSTEM, "--config %s: has no config.json", given);
    return path;
}

bool model_load_likely_config(struct model *model, struct error *error)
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
            model->likely_config = model_load_found_config(model, config_path(place), &ignored);
    return true;
}

struct config_search {
    struct model *model;
    const cJSON *derived;
    const struct folder *tokenizer; /* that the records name; its config may be of any model */
    struct error first_misfit;
    bool has_met_unknown_class; /* in a config that is meant to be this model's */
};

static bool has_tokenizer(const struct folder *folder)
{
    return companions_found(folder, COMPANIONS_TOKENIZER);
}

/* Megatron's records name a base and a tokenizer too, but only its reader can see them. */
static bool add_recorded_places(struct config_search *search, struct error *error)
{
    struct model *model = search->model;
    const cJSON *derived = search->derived;
    const char *base = cJSON_GetStringValue(derived_config_fact(derived, FACT_BASE_MODEL));
    if (base && !model->base_name &&
        (!(model->base_name = arena_string(&model->arena, base, strlen(base), error)) ||
         !places_add_named_base(model, error)))
        return false;
    const char *name = cJSON_GetStringValue(derived_config_fact(derived, FACT_TOKENIZER));
    if (text_match(name, "*/*.model", NULL) && !(name = path_parent(name, &model->arena, error)))
        return false;
    search->tokenizer = places_open_named(model, name, has_tokenizer);
    return !search->tokenizer || places_add(model, search->tokenizer, error);
}

/* Leaves the config in the model if it is this model's. If not, fails with the reason. */
static bool try_config(struct config_search *search, const struct folder *folder, const char *path,
                       struct error *error)
{
    struct model *model = search->model;
    CLEANUP(json_free)
    cJSON *config = model->options->config ? load_config(model, path, error)
                                           : model_load_found_config(model, path, error);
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
           native_config_keep_tokens(model, places_find_tokenizer(model, &ignored), error);
}
