/* The folder that PEFT's save_pretrained would have written. */
#include "model/adaptation.h"

#include "base/text.h"
#include "container/json.h"
#include "view/weights.h"

#include <limits.h>
#include <string.h>

static bool plan_folder(struct model *model, const struct adapter *adapter, const char *name,
                        struct precision precision, struct adapter_folder *folder, struct error *error)
{
    static const char *const taken[] = { "", "*/*", "adapter_*", NULL };
    bool is_at_top = adapter->names.count == 1 || text_equals(name, PEFT_DEFAULT_NAME);
    if (!is_at_top && (text_match_any(name, taken) || strlen(name) > NAME_MAX))
        return error_set(error, ERROR_UNSUPPORTED, "no folder can be named after the adapter '%.100s'", name);
    folder->subfolder = is_at_top ? NULL : name;
    return (folder->tensors = catalog_copy(model->as_saved, error)) &&
           adapter_extract(adapter, name, folder->tensors, model->base, error) &&
           transform_precision(folder->tensors, precision, error) &&
           (folder->settings = json_print(adapter->settings, true, &model->arena, error));
}

static bool plan_one(struct model *model, const char *name, struct precision precision,
                     struct adapter_folder *folder, struct error *error)
{
    if (model->adapter->names.count == 1)
        return plan_folder(model, model->adapter, name, precision, folder, error);
    struct adapter own = *model->adapter;
    own.settings = NULL;
    bool is_planned = model_find_adapter_settings(model, &own, name, model->as_saved, error) &&
                      plan_folder(model, &own, name, precision, folder, error);
    json_free(&own.settings);
    return is_planned || error_prefix(error, "adapter %.100s", name);
}

bool model_plan_adapter_view(struct model *model, struct precision precision, adapter_view *view,
                             struct error *error)
{
    if (!model->adapter) {
        error_set(error, ERROR_UNSUPPORTED, "holds no PEFT adapter");
        return error_hint(error, "Leave --view adapter out.");
    }
    vector_each (name, &model->adapter->names) {
        struct adapter_folder folder;
        if (!plan_one(model, *name, precision, &folder, error) ||
            !vector_push(&model->arena, view, folder, error))
            return false;
    }
    return true;
}

bool adapter_view_add(const adapter_view *view, struct node *folder, struct arena *arena, struct error *error)
{
    vector_each (each, view) {
        struct node *own =
            each->subfolder ? node_add(folder, each->subfolder, NODE_FOLDER, arena, error) : folder;
        /* PEFT reads no shards. */
        if (!own || !node_add_text(own, "adapter_config.json", each->settings, arena, error) ||
            !weights_add(own, "adapter_model", each->tensors->tensors.items, each->tensors->tensors.count,
                         CKPTFS_NEVER_SPLIT, arena, error))
            return false;
    }
    return true;
}
