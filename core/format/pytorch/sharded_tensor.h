/* One rank's part of a pickled ShardedTensor or DTensor. */
#pragma once

#include "container/blob.h"
#include "container/value.h"

struct local_shard {
    struct stored_tensor stored;
    struct shape corner;
};

struct sharded_tensor {
    enum dtype dtype;
    struct shape shape;
    VECTOR(struct local_shard) shards;
    int64_t rank, world_size;       /* -1 and 0 where the pickle does not say */
    int64_t group_rank, group_size; /* among the ranks that the pickle accounts for; others repeat them */
};

bool sharded_tensor_parse(const struct value *value, struct sharded_tensor *tensor, struct arena *arena,
                          struct error *error);
