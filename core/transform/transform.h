/* Transforms change a catalog in place, and build only recipes: no tensor is computed here. */
#pragma once

#include "catalog/catalog.h"

#include <cJSON.h>

/* Removes DDP's `module.` from the front of the names, and refuses what is only a stand-in for weights. */
bool transform_unwrap(struct catalog *catalog, struct error *error);
/* Removes `prefix`, and a dot after it, from the names that have it. Fails if none has. */
bool transform_strip_prefix(struct catalog *catalog, const char *prefix, struct error *error);

/* Refuses tensors that repeat their files' bytes so often that reading them all would never end. */
bool transform_check_repeats(const struct catalog *catalog, const struct file_set *files,
                             struct error *error);

/* Takes the frozen parameters that the trainer left out from the base model, or fails naming one. */
struct base_model;
bool transform_fill(struct catalog *catalog, const struct base_model *base, struct error *error);

/* Finds the ties that `config` declares, where the values bear them out. If they don't, the config is
 * changed to match them. A tied name that the source left out is restored. */
bool transform_find_ties(struct catalog *catalog, cJSON *config, array_reader *read, struct error *error);

/* Gives the experts and routers that DeepSpeed's AutoEP replaced the names and packing of transformers' own.
 */
bool transform_undo_auto_ep(struct catalog *catalog, struct error *error);
/* Removes a wrapper, drops the tied names that a loader restores, and undoes what transformers does on
 * loading. Find the ties first. `config` and `base` may be NULL. */
bool transform_hub_names(struct catalog *catalog, cJSON *config, const struct catalog *base,
                         struct error *error);
/* Adds the multi-token-prediction layers that only `base` has. The catalog must have the Hub's names. */
bool transform_add_prediction_layers(struct catalog *catalog, const cJSON *config, const struct catalog *base,
                                     struct error *error);

/* Makes each floating-point tensor the mean of its values in `earlier` and its own. */
bool transform_average(struct catalog *catalog, struct catalog *const *earlier, size_t count,
                       array_reader *read, struct error *error);

struct precision {
    enum { PRECISION_WORKING, PRECISION_MASTER, PRECISION_FIXED } kind;
    enum dtype fixed;
};

/* Leaves in each tensor's `values` what is to be served. */
bool transform_precision(struct catalog *catalog, struct precision precision, struct error *error);
/* Whether `precision` takes to fp16 any value that training did not already hold in fp16. */
bool precision_may_overflow(const struct catalog *catalog, struct precision precision);
