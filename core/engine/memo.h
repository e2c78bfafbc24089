/* Blocks of floats that cost too much to make at every read. There is one store for the whole process, so
 * that memory stays bounded however many checkpoints of a run are open. Thread-safe. */
#pragma once

#include "base/error.h"

struct memo_key {
    uint64_t owner, kind, index;
};

/* Must give the same values for the same key, since a block may be dropped and made again. */
typedef bool memo_maker(const void *context, uint64_t index, float *out, struct error *error);

/* Returns `count` floats, aligned to 64 bytes, which stay until memo_release. While one thread makes a block,
 * others that want it wait. */
const float *memo_acquire(struct memo_key key, size_t count, memo_maker *make, const void *context,
                          struct error *error);
/* For CLEANUP. Takes a pointer to NULL too. */
void memo_release(const float *const *values);

/* Offers the memory of an owner's blocks of one kind to the next that are made. */
void memo_retire(uint64_t owner, uint64_t kind);
