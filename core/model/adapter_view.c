/* The folder that PEFT's save_pretrained would have written. */
#include "model/adaptation.h"

#include "base/text.h"
#include "container/json.h"
#include "model/views.h"
#include "view/weights.h"

#include <limits.h>
#include <string.h>

static bool add_folder(struct model *model, const struct adapter *adapter, const char *name,
                       struct view_request *request, struct error *error)
{
    static const char *const taken[] = { "", "*/*", "adapter_*", NULL };
    struct arena *arena = &model->arena;
    bool is_at_top = adapter->names.count == 1 || text_equals(name, PEFT_DEFAULT_NAME);
    if (!is_at_top && (text_match_any(name, taken) || strlen(name) > NAME_MAX))
        return error_set(error, ERROR_UNSUPPORTED, "no folder can be named after the adapter '%.100s'", name);
    struct node *folder =
        is_at_top ? request->folder : node_add(request->folder, name, NODE_FOLDER, arena, error);
    struct catalog *tensors = folder ? catalog_copy(model->as_saved, error) : NULL;
    if (!tensors || !adapter_extract(adapter, name, tensors, model->base, error) ||
        !(tensors = view_cast(request, tensors, error)))
        return false;
    request->shown = request->shown ? request->shown : tensors;
    /* PEFT reads no shards. */
    return node_add_text(folder, "adapter_config.json", json_print(adapter->settings, true, arena, error),
                         arena, error) &&
           weights_add(folder, "adapter_model", tensors->tensors.items, tensors->tensors.count,
                       CKPTFS_NEVER_SPLIT, arena, error);
}

static bool add_one(struct model *model, const char *name, struct view_request *request, struct error *error)
{
    if (model->adapter->names.count == 1)
        return add_folder(model, model->adapter, name, request, error);
    struct adapter own = *model->adapter;
    own.settings = NULL;
    bool is_added = model_find_adapter_settings(model, &own, name, model->as_saved, error) &&
                    add_folder(model, &own, name, request, error);
    json_free(&own.settings);
    return is_added || error_prefix(error, "adapter %.100s", name);
}

bool view_adapter(struct model *model, struct view_request *request, struct error *error)
{
    if (!model->adapter)
        return error_set(error, ERROR_UNSUPPORTED, "holds no PEFT adapter");
    if (model->options->average)
        return error_set(error, ERROR_UNSUPPORTED, "an average of adapted models is no adapter");
    vector_each (name, &model->adapter->names)
        if (!add_one(model, *name, request, error))
            return false;
    return request->folder != model->root || view_add_companions(model, request, error);
}
