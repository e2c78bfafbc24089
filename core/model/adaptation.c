#include "model/adaptation.h"

#include "base/text.h"
#include "container/json.h"
#include "container/safetensors.h"

#include <string.h>

static const char adapter_file[] = "adapter_model.safetensors";

/* transformers would load the adapter on top, which is right only if it was not merged already. */
static bool check_no_adapter_beside(const struct model *model, struct error *error)
{
    const struct folder *folder = model->location.shards;
    if (model->location.format != &hub_format || !folder_file(folder, "adapter_config.json") ||
        !folder_match(folder, "adapter_model.*"))
        return true;
    error_set(error, ERROR_UNSUPPORTED,
              "holds a model and an adapter, and does not say whether they are merged");
    return error_hint(error, "Name the model's file to get it alone. To fold the adapter into it, name the "
                             "adapter's file and give --base this folder.");
}

static bool has_trained_copy(const struct model *model, const char *weight_name)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct error ignored;
    const char *module =
        arena_string(&scratch, weight_name, strlen(weight_name) - strlen("weight"), &ignored);
    struct peft_name copy = { PEFT_TRAINED_COPY, module, model->adapter->names.items[0], "weight" };
    return module && catalog_find(model->trained, peft_name_join(&copy, &scratch, &ignored));
}

static bool base_has_table(const struct model *model, const struct shape *shape)
{
    if (model->base)
        vector_each (tensor, &model->base->tensors)
            if (shape_equals(&(*tensor)->values->shape, shape) && adapter_names_a_table((*tensor)->name))
                return true;
    return false;
}

/* PEFT's file is often a placeholder, so it is asked only for what the shards lack: an embedding or head that
 * was resized and stayed frozen, which the base model cannot give. */
static bool take_resized_table(struct model *model, const struct safetensors_entry *entry,
                               struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct catalog *catalog = model->trained;
    struct tensor *known = catalog_find(catalog, entry->name);
    struct peft_name parts;
    if (!peft_name_parse(entry->name, &parts, &scratch, error))
        return false;
    if (parts.role > PEFT_BASE_LAYER || !adapter_names_a_table(peft_name_target(&parts, &scratch, error)) ||
        (known && known->values) || !text_after(entry->name, model->adapter->prefix) ||
        has_trained_copy(model, entry->name) || base_has_table(model, &entry->tensor.shape))
        return true;
    if (entry->tensor.shape.rank != 2 || !shape_count(&entry->tensor.shape))
        return parts.role == PEFT_BASE_LAYER ||
               error_set(
                   error, ERROR_UNSUPPORTED,
                   "%s was resized, but the shards leave it out as frozen, and %s has only a placeholder",
                   entry->name, adapter_file);
    const struct array *values = array_stored(&entry->tensor, &model->arena, error);
    if (!known || !values)
        return catalog_add(catalog, entry->name, values, error) != NULL;
    known->values = values;
    return true;
}

static bool take_resized_tables(struct model *model, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    const char *path = folder_file(model->location.trail.items[0], adapter_file);
    if (!path || model->adapter->lacks_its_name || !adapter_needs_base(model->adapter, model->trained))
        return true;
    struct error ignored; /* the shards decide whether the checkpoint is whole */
    struct safetensors header;
    if (!safetensors_open_path(&header, &model->files, path, &scratch, &ignored))
        return true;
    vector_each (entry, &header.entries)
        if (!take_resized_table(model, entry, error))
            return false;
    return true;
}

bool model_find_adapter(struct model *model, struct error *error)
{
    struct catalog *catalog = model->trained;
    if (!adapter_recognize(catalog, &model->adapter, error))
        return false;
    struct adapter *adapter = model->adapter;
    if (!adapter)
        return check_no_adapter_beside(model, error);
    return model_find_adapter_settings(model, adapter, adapter->names.items[0], catalog, error) &&
           take_resized_tables(model, error) && (model->as_saved = catalog_copy(catalog, error)) &&
           adapter_restore_names(adapter, catalog, error);
}

bool model_fill_adapted(struct model *model, const struct base_model *base, struct error *error)
{
    struct adapter *adapter = model->adapter;
    bool is_folded = model->options->names == CKPTFS_NAMES_HUB;
    if (is_folded && !adapter_check_foldable(adapter, error))
        return false;
    if (!adapter_needs_base(adapter, model->trained))
        return transform_fill(model->trained, base, error);
    if (!adapter_fill(adapter, model->trained, base, cpu_read, error))
        return false;
    return is_folded || !adapter->unlike_live ||
           adapter_refuse(
               error,
               "the base model's %s is not as the live model held it, so --names trained cannot be served",
               adapter->unlike_live);
}

static bool note_merge(struct model *model, struct error *error)
{
    const struct adapter *adapter = model->adapter;
    const char *origin = adapter->origin ? adapter->origin : "--lora-alpha, as a plain LoRA";
    return catalog_note(model->trained,
                        arena_format(&model->arena, error,
                                     "The LoRA adapter is folded in, with the settings from %s.", origin),
                        error) &&
           (!adapter_replaces_head(adapter) ||
            catalog_note(model->trained,
                         arena_format(&model->arena, error,
                                      "The adapter's task is %s, which config.json may not say: load the "
                                      "model with that task's class and number of labels.",
                                      json_text(adapter->settings, "task_type")),
                         error));
}

bool model_merge_adapter(struct model *model, struct error *error)
{
    struct catalog *live = model->trained, *merged = catalog_copy(live, error);
    const char *source = model->location.shards->path;
    if (!merged || !adapter_merge(model->adapter, merged, model->likely_config, error))
        return error_prefix(error, "%s", source);
    /* Only without PEFT's wrappers can the tensors be held against a config. */
    model->trained = merged;
    bool is_merged = note_merge(model, error) && model_choose_config(model, error) &&
                     ((adapter_check_unquantized(model->config, error) &&
                       adapter_untie(model->adapter, merged, model->config, error)) ||
                      error_prefix(error, "%s", source)) &&
                     model_settle_names(model, error);
    model->merged = model->trained;
    model->trained = live;
    return is_merged && model_settle_names(model, error);
}
