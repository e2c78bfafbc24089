/* One rank's part of a pickled ShardedTensor or DTensor. */
#pragma once

#include "container/blob.h"
#include "container/value.h"

struct local_shard {
    struct stored_tensor stored;
    struct shape corner;
};

/* How a DTensor is cut over its mesh: along each of these axes in turn. */
struct mesh_cut {
    struct shape mesh, coordinates; /* the second is this rank's, and empty if it is outside the mesh */
    unsigned count;
    struct {
        unsigned axis, dimension;
    } steps[MAX_DIMENSIONS];
};

/* Narrows `sizes` from the whole tensor to the piece at `coordinates`. */
bool mesh_cut_apply(const struct mesh_cut *cut, const struct shape *coordinates, struct shape *corner,
                    struct shape *sizes, struct error *error);

struct sharded_tensor {
    enum dtype dtype;
    struct shape shape;
    VECTOR(struct local_shard) shards;
    struct mesh_cut cut;
    int64_t rank, world_size;       /* -1 and 0 where the pickle does not say */
    int64_t group_rank, group_size; /* among the ranks that the pickle accounts for; others repeat them */
};

bool sharded_tensor_parse(const struct value *value, struct sharded_tensor *tensor, struct arena *arena,
                          struct error *error);
