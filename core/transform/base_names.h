/* A base model's files have the Hub's names, and a checkpoint has those of the live model. */
#pragma once

#include "catalog/catalog.h"

#include <cJSON.h>

struct base_model {
    const struct catalog *catalog; /* or NULL */
    cJSON *config;                 /* or NULL */
};

struct live_name {
    const char *name;
    bool is_converted; /* loading also joins, stacks or permutes the values */
};

/* What transformers loads each of the base's tensors into, in their order. */
const struct live_name *base_live_names(const struct base_model *base, struct arena *arena,
                                        struct error *error);
