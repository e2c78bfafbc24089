/* The local state_dicts of Megatron's ranks, joined into that of the model on one rank. */
#pragma once

#include "format/megatron/rank_grid.h"
#include "format/rank_slices.h"

struct stages {
    struct joiner joiner;
    const struct rank_grid *grid;
    const struct settings *settings;
    uint64_t local_experts;
    uint64_t count;
    struct sliced_state *states; /* in the order of their layers: by virtual stage, then by pipeline rank */
};

/* `joiner`, `grid` and `settings` must be set. */
bool stages_init(struct stages *stages, uint64_t virtual_stages);
bool stages_add(struct stages *stages, struct rank_file *file, uint64_t virtual_stage,
                const struct value *dict);
bool stages_fill_catalog(struct stages *stages);
