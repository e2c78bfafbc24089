/* From a run of an array's elements to the stored bytes that they are computed from. */
#pragma once

#include "catalog/array.h"

struct source_walk {
    bool (*visit)(void *context, struct blob *blob, uint64_t offset, uint64_t size, struct error *error);
    void *context;
    uint64_t slack_bytes; /* a strided view's gaps up to this size count as read */
    struct error *error;
    /* If set, it is given the runs of arrays that lie in an archive, and nothing is read to locate them. */
    bool (*visit_archived)(void *context, const struct array *array, uint64_t first, uint64_t count);
};

/* A fold's factors count whole. Reads only what locates a deferred array. */
bool sources_visit(const struct source_walk *walk, const struct array *array, uint64_t first, uint64_t count);
