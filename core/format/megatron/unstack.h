/* From the keys of torch_dist, which stack layers and experts, to the state_dict of the model on one rank. */
#pragma once

#include "format/megatron/settings.h"

struct unstacker {
    struct loader *loader;
    bool has_local_norms;     /* rather than Transformer Engine's, which are part of the next linear layer */
    bool has_grouped_experts; /* one module for all, with a number after each weight's name */
};

struct unstacker unstacker_new(struct loader *loader, const struct settings *settings);

/* Adds every tensor that `key` holds. `master` may be NULL. */
bool unstack(const struct unstacker *unstacker, const char *key, const struct array *weight,
             const struct array *master);
