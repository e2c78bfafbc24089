/* The order of the transforms that change names. */
#include "model/model.h"

#include "transform/native_names.h"
#include "transform/transform.h"

static bool find_ties(struct model *model, struct catalog *catalog, struct error *error)
{
    return transform_find_ties(catalog, model->config, cpu_read, error);
}

bool model_settle_names(struct model *model, struct error *error)
{
    const char *prefix = model->options->strip_prefix;
    return (!prefix || transform_strip_prefix(model->trained, prefix, error)) &&
           (find_ties(model, model->trained, error) ||
            error_prefix(error, "%s", model->location.shards->path));
}

bool model_give_hub_names(struct model *model, struct error *error)
{
    struct catalog *named = model->named;
    return transform_native_names(named, model->config, error) &&
           (!model->config || transform_undo_auto_ep(named, error)) && find_ties(model, named, error) &&
           transform_hub_names(named, model->config, model->base, error) &&
           transform_add_prediction_layers(named, model->config, model->base, error);
}
