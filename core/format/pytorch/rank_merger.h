/* Joins the ShardedTensors and DTensors of a family of per-rank files into a catalog's tensors. */
#pragma once

#include "catalog/tiling.h"
#include "format/pytorch/nested_state.h"
#include "format/pytorch/rank_family.h"
#include "format/pytorch/sharded_tensor.h"
#include "format/state_dict.h"

struct pieces {
    struct tensor *tensor;
    struct shape shape;
    box_list boxes;
};

struct rank_merger {
    struct state_dict state; /* with the catalog to fill */
    struct rank_family family;
    VECTOR(struct pieces *) sharded;
    struct map pieces, replicas; /* by name; by name and corner */
    uint64_t piece_count;
    int64_t world_size;
};

/* Adds one rank's part of a tensor, and leaves it in `local`, which lives in `scratch`. */
bool rank_merger_add(struct rank_merger *merger, size_t rank, const struct state_entry *entry,
                     struct sharded_tensor *local, struct arena *scratch);
/* Fails if a rank or a piece is missing. */
bool rank_merger_finish(struct rank_merger *merger);

/* Reads the groups and the state of the optimizer that verl or accelerate saved beside `model`. */
bool rank_optimizer_read(const struct rank_merger *model);
