/* Transforms change a catalog in place, and build only recipes: no tensor is computed here. */
#pragma once

#include "catalog/catalog.h"

#include <cJSON.h>

/* Removes DDP's `module.` from the front of the names, and refuses what is only a stand-in for weights. */
bool transform_unwrap(struct catalog *catalog, struct error *error);

/* Takes the frozen parameters that the trainer left out from `base`, which may be NULL, or fails naming one.
 */
bool transform_fill(struct catalog *catalog, const struct catalog *base, struct error *error);

/* Finds the ties that `config` declares, where the values bear them out. If they don't, the config is
 * changed to match them. */
bool transform_find_ties(struct catalog *catalog, cJSON *config, array_reader *read, struct error *error);
/* Drops the tied names that save_pretrained drops. Without a config, that is all of them. */
bool transform_drop_ties(struct catalog *catalog, bool has_config, struct error *error);

struct precision {
    enum { PRECISION_WORKING, PRECISION_MASTER, PRECISION_FIXED } kind;
    enum dtype fixed;
};

/* Leaves in each tensor's `values` what is to be served. */
bool transform_precision(struct catalog *catalog, struct precision precision, struct error *error);
/* Whether `precision` takes to fp16 any value that training did not already hold in fp16. */
bool precision_may_overflow(const struct catalog *catalog, struct precision precision);
