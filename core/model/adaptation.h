/* The stages that a PEFT run adds to opening a checkpoint. */
#pragma once

#include "model/model.h"
#include "transform/adapter/adapter.h"
#include "transform/transform.h"

/* adaptation.c */

/* Sets `adapter` and `as_saved` if `trained` holds one, and gives its tensors their live names. */
bool model_find_adapter(struct model *model, struct error *error);
/* Adds to `trained` the frozen weights that the run did not save. */
bool model_fill_adapted(struct model *model, const struct base_model *base, struct error *error);
/* Sets `merged`, with its config chosen and its names settled. */
bool model_merge_adapter(struct model *model, struct error *error);

/* adapter_settings.c. Fills in the settings of the adapter called `name`. */
bool model_find_adapter_settings(struct model *model, struct adapter *adapter, const char *name,
                                 const struct catalog *catalog, struct error *error);
