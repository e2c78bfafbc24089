/* Joins the plain slices that tensor-parallel ranks save with no record of how they were cut. */
#pragma once

#include "container/value.h"
#include "format/format.h"

enum join {
    JOIN_UNKNOWN,
    JOIN_REPLICAS,
    JOIN_ROWS,
    JOIN_COLUMNS,
    JOIN_GATED_ROWS, /* each slice is its share of the first half, then of the second */
};

struct join_rule {
    const char *pattern; /* of text_match; NULL ends a table */
    enum join join;
};

enum join join_for(const struct join_rule *rules, const char *name);

struct rank_slice {
    uint64_t rank;
    const struct array *values;
    const char *path;
};

struct sliced_tensor {
    const char *name;
    VECTOR(struct rank_slice) slices;
};

/* Zero-initialise to start. */
struct sliced_state {
    VECTOR(struct sliced_tensor *) tensors;
    struct map by_name;
};

struct repeat {
    const char *name;
    struct rank_slice first, second;
};

struct joiner {
    struct loader *loader;
    struct arena scratch; /* holds the states too */
    uint64_t pieces;
    VECTOR(struct repeat) repeats;
    struct map comparisons; /* from a file's path to how often its copies of others' slices are compared */
};

void joiner_destroy(struct joiner *joiner);

const struct array *joiner_read_tensor(struct joiner *joiner, const char *name, const struct value *value);
/* Copies the name, which is NULL after a failed allocation. Several files may hold the same rank's slice. */
bool joiner_add(struct joiner *joiner, struct sliced_state *state, const char *name, struct rank_slice slice);
const struct array *joiner_join(struct joiner *joiner, const struct sliced_tensor *tensor, enum join join,
                                uint64_t ranks);

bool joiner_expect_equal(struct joiner *joiner, struct repeat repeat);
/* Call last: compares the starts of what must be equal, the only trace that a file of another run leaves. */
bool joiner_check_repeats(struct joiner *joiner);
