/* Tells the caller of a long job how far it is. Threads may share it. */
#pragma once

#include "base/shape.h"

#include <stdatomic.h>

typedef void progress_listener(void *context, uint64_t done_bytes, uint64_t total_bytes);

struct progress {
    progress_listener *listener; /* or NULL */
    void *context;
    uint64_t total_bytes;
    _Atomic uint64_t done_bytes;
};

static inline void progress_advance(struct progress *progress, uint64_t bytes)
{
    if (!progress->listener)
        return;
    uint64_t done_bytes = atomic_fetch_add(&progress->done_bytes, bytes) + bytes;
    progress->listener(progress->context, min_u64(done_bytes, progress->total_bytes), progress->total_bytes);
}
