/* From the names and packing of Megatron, torchtitan and Meta's releases to those of the Hub. */
#pragma once

#include "transform/native_tables.h"

/* NULL for a catalog of any other trainer. `config` may be NULL. */
const struct native_family *native_family_of(const struct catalog *catalog, const cJSON *config);

/* Leaves exactly the tensors of the config's class, or fails. Without `config`, what the trainer recorded
 * decides. Does nothing to a catalog of another trainer, or to one that is marked as untranslated. */
bool transform_native_names(struct catalog *catalog, const cJSON *config, struct error *error);
