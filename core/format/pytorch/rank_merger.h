/* Joins the ShardedTensors and DTensors of a family of per-rank files into a catalog's tensors. */
#pragma once

#include "catalog/tiling.h"
#include "container/torch_file.h"
#include "format/pytorch/nested_state.h"
#include "format/pytorch/rank_family.h"
#include "format/pytorch/sharded_tensor.h"
#include "format/state_dict.h"

struct pieces {
    struct tensor *tensor;
    struct shape shape;
    box_list boxes;
};

/* A tensor as the last file that was parsed has it. Of `local.shards`, only the count is left. */
struct latest_part {
    struct pieces *pieces;
    struct sharded_tensor local;
    struct stored_tensor stored; /* its first shard */
};

struct rank_merger {
    struct state_dict state; /* with the catalog to fill */
    struct rank_family family;
    VECTOR(struct pieces *) sharded;
    struct map pieces, replicas; /* by name; by name and corner */
    uint64_t piece_count;
    int64_t world_size;
    VECTOR(struct latest_part) latest; /* kept only during rank_series_visit */
    bool keeps_latest;
    bool needs_every_pickle; /* for more than its DTensors */
};

/* Adds one rank's part of a tensor, and leaves it in `local`, which lives in `scratch`. */
bool rank_merger_add(struct rank_merger *merger, size_t rank, const struct state_entry *entry,
                     struct sharded_tensor *local, struct arena *scratch);
bool rank_merger_add_shard(struct rank_merger *merger, struct pieces *pieces, const struct local_shard *shard,
                           int64_t group_size);
/* Fails if a rank or a piece is missing. */
bool rank_merger_finish(struct rank_merger *merger);

/* rank_series.c. As torch_files_visit on the family, but adds the DTensors of a file that only repeats an
 * earlier one's pickle without a visit. */
bool rank_series_visit(struct rank_merger *merger, torch_file_visitor *visit, void *context);

/* rank_evidence.c. Fails if the files are seen to come from several saves. */
bool rank_evidence_check(const struct rank_merger *merger);

/* Reads the groups and the state of the optimizer that verl or accelerate saved beside `model`. */
bool rank_optimizer_read(const struct rank_merger *model);
