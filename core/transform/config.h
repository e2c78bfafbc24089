/* Makes config.json agree with the tensors that it is served with. */
#pragma once

#include "catalog/catalog.h"

#include <cJSON.h>

/* Fails, with the contradiction as its message, if the config is not this model's. A resized vocabulary is
 * corrected and noted. */
bool config_reconcile(cJSON *config, struct catalog *catalog, struct error *error);

/* States the served dtype, and removes what would mislead a loader. */
bool config_finish(cJSON *config, const struct catalog *served, bool is_master, struct error *error);
/* Whether a config that does not mention tie_word_embeddings means them tied. `config` may be NULL. */
bool config_ties_by_default(const cJSON *config);
