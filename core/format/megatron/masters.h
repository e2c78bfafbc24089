/* The fp32 masters of a torch_dist checkpoint, in the forms of optimizer state that name them. */
#pragma once

#include "format/megatron/settings.h"
#include "format/pytorch/dcp.h"

struct masters {
    struct dcp *dcp;
    struct map by_weight;   /* from a weight's key to its master's entry */
    struct map true_shapes; /* from the key of a state in flattened ranges to its shape */
    unsigned comparisons_left;
};

bool megatron_is_optimizer_key(const char *key);

/* Also tells the catalog why, if training had masters that cannot be served. */
bool masters_index(struct masters *masters, struct dcp *dcp, const struct settings *settings);
/* Leaves `*master` NULL if the weight has none. */
bool masters_find(struct masters *masters, const char *key, const struct array *weight,
                  const struct array **master);
