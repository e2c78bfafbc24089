/* The model folder, and the parts of it that other views share. */
#include "model/views.h"

#include "container/json.h"
#include "transform/config.h"
#include "view/weights.h"

#define DEFAULT_MAX_SHARD_BYTES UINT64_C(50000000000)

uint64_t view_max_shard_bytes(const struct model *model)
{
    return model->options->max_shard_bytes ? model->options->max_shard_bytes : DEFAULT_MAX_SHARD_BYTES;
}

struct catalog *view_cast(struct view_request *request, const struct catalog *catalog, struct error *error)
{
    struct catalog *copy = catalog_copy(catalog, error);
    request->may_overflow |= precision_may_overflow(catalog, request->precision);
    return copy && transform_precision(copy, request->precision, error) ? copy : NULL;
}

static bool add_config(struct model *model, const struct view_request *request, struct error *error)
{
    CLEANUP(json_free) cJSON *config = json_copy(model->config, error);
    if (!config)
        return !model->config;
    return config_finish(config, request->shown, request->precision.kind == PRECISION_MASTER, error) &&
           node_add_text(request->folder, "config.json", json_print(config, true, &model->arena, error),
                         &model->arena, error);
}

bool view_add_companions(struct model *model, const struct view_request *request, struct error *error)
{
    return node_copy_children(request->folder, model->companions, &model->arena, error);
}

bool view_model(struct model *model, struct view_request *request, struct error *error)
{
    uint64_t max_shard_bytes = view_max_shard_bytes(model);
    struct catalog *shown = request->shown = view_cast(request, model->named, error), *grouped;
    if (!shown ||
        !weights_add(request->folder, "model", shown->tensors.items, shown->tensors.count, max_shard_bytes,
                     &model->arena, error) ||
        !add_config(model, request, error) || !view_add_companions(model, request, error))
        return false;
    return model->options->hides_param_groups ||
           ((grouped = view_cast(request, model->trained, error)) &&
            param_groups_add(request->folder, grouped, max_shard_bytes, error));
}

bool view_master(struct model *model, struct view_request *request, struct error *error)
{
    request->precision = (struct precision){ PRECISION_MASTER, DTYPE_NONE };
    return view_model(model, request, error);
}
