/* Finds an adapter's settings: PEFT's own file, else verl's, with the user's options over both. */
#include "model/adaptation.h"

#include "base/text.h"
#include "container/json.h"
#include "io/path.h"

#include <unistd.h>

static const char settings_name[] = "adapter_config.json";

static const char *find_in(struct model *model, const char *folder, const char *subfolder, const char *name)
{
    struct error ignored;
    const char *path =
        arena_format(&model->arena, &ignored, "%s/%s%s%s", folder, subfolder, *subfolder ? "/" : "", name);
    return path && access(path, F_OK) == 0 && path_is_safe_to_serve(path) ? path : NULL;
}

static const char *find_in_checkpoint(struct model *model, const char *subfolder, const char *name)
{
    const char *path = NULL;
    for (size_t i = model->location.trail.count; !path && i-- > 0;)
        path = find_in(model, model->location.trail.items[i]->path, subfolder, name);
    return path;
}

/* Trainer's final save leaves the file in the run's folder, even where its checkpoints have none. */
static const char *find_in_run(struct model *model, const char *subfolder)
{
    struct error ignored;
    const char *checkpoint = model->location.trail.items[0]->path;
    const char *run = text_match(path_name(checkpoint), "checkpoint-#", NULL)
                          ? path_parent(checkpoint, &model->arena, &ignored)
                          : NULL;
    return run ? find_in(model, run, subfolder, settings_name) : NULL;
}

/* PEFT saves each adapter but the default one in a subfolder of its name. */
static const char *find_peft_file(struct model *model, const struct adapter *adapter, const char *name)
{
    const char *own = text_equals(name, PEFT_DEFAULT_NAME) ? "" : name;
    const char *path = find_in_checkpoint(model, own, settings_name);
    if (!path && adapter->names.count == 1)
        path = find_in_checkpoint(model, "", settings_name);
    if (!path && adapter->names.count == 1)
        path = find_in_checkpoint(model, "lora_adapter", settings_name);
    return path ? path : find_in_run(model, own);
}

static bool load(struct model *model, struct adapter *adapter, const char *path, struct error *error)
{
    adapter->origin = path;
    if (!path || (!adapter->is_order_given && !file_open_to_serve(&model->files, path, error)) ||
        !(adapter->settings = json_load(&model->files, path, error)))
        return false;
    return cJSON_IsObject(adapter->settings) ||
           error_set(error, ERROR_CORRUPT, "%s: is not a JSON object", path);
}

static bool load_peft_file(struct model *model, struct adapter *adapter, const char *path,
                           struct error *error)
{
    return load(model, adapter, path, error) &&
           (json_text(adapter->settings, "peft_type") ||
            error_set(error, ERROR_UNSUPPORTED, "%s: has no peft_type, so it is not PEFT's", path));
}

static bool load_given(struct model *model, struct adapter *adapter, const char *given, struct error *error)
{
    const char *path = path_is_folder(given) ? path_join(given, settings_name, &model->arena, error) : given;
    if (path && access(path, F_OK) != 0)
        return error_errno(error, "--adapter-config %s", path);
    return load_peft_file(model, adapter, path, error);
}

static bool infer(struct model *model, struct adapter *adapter, const struct catalog *catalog,
                  struct error *error)
{
    const char *verl = find_in_checkpoint(model, "", "lora_train_meta.json");
    const char *base = model->options->base ? model->options->base : model->base_name;
    if (verl && !load(model, adapter, verl, error))
        return false;
    if (!verl && !(adapter->settings = cJSON_CreateObject()))
        return error_no_memory(error);
    return json_set(adapter->settings, "base_model_name_or_path", json_create_text(base), error) &&
           adapter_infer_settings(adapter, catalog, error);
}

static bool apply_alpha(struct model *model, struct adapter *adapter, struct error *error)
{
    double given = model->options->lora_alpha,
           recorded = json_real(json_get(adapter->settings, "lora_alpha"), 0);
    if (given == 0 || given == recorded)
        return true;
    bool is_whole = given < INT32_MAX && given == (int32_t)given;
    return json_set(adapter->settings, "lora_alpha",
                    is_whole ? json_create_integer((int32_t)given) : json_create_real(given), error) &&
           (recorded == 0 ||
            catalog_note(model->trained,
                         arena_format(&model->arena, error, "--lora-alpha replaces the %g that %s records.",
                                      recorded, adapter->origin),
                         error));
}

bool model_find_adapter_settings(struct model *model, struct adapter *adapter, const char *name,
                                 const struct catalog *catalog, struct error *error)
{
    /* The options speak of one adapter, so among several they go to the one at the top of the view. */
    bool takes_options = adapter->names.count == 1 || text_equals(name, PEFT_DEFAULT_NAME);
    const char *given = takes_options ? model->options->adapter_config : NULL;
    const char *path = given ? NULL : find_peft_file(model, adapter, name);
    adapter->is_order_given = given != NULL;
    bool is_found = given                       ? load_given(model, adapter, given, error)
                    : path                      ? load_peft_file(model, adapter, path, error)
                    : adapter->names.count == 1 ? infer(model, adapter, catalog, error)
                                                : (adapter->settings = cJSON_CreateObject()) != NULL;
    return is_found && (!takes_options || apply_alpha(model, adapter, error));
}
