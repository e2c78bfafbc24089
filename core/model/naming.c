/* The order of the transforms that change names. */
#include "model/model.h"

#include "transform/transform.h"

bool model_settle_names(struct model *model, struct error *error)
{
    return transform_find_ties(model->trained, model->config, model->engine.backend->run, error);
}

bool model_give_hub_names(struct model *model, struct error *error)
{
    return transform_drop_ties(model->served, model->config != NULL, error);
}
