/* Seeded random recipes of every kind, whose leaves lie in memory and in a file. */
#pragma once

#include "catalog/array.h"

extern struct arena trees_arena;
extern struct error trees_error;
/* The last two arguments of a constructor. */
#define IN_TREES &trees_arena, &trees_error

/* Frees all the arrays that have been made. */
void trees_clear(void);
void *trees_allocate(size_t size);
uint64_t trees_random_below(uint64_t limit);

/* `bytes` is copied to the file. */
const struct array *trees_stored(enum dtype dtype, const struct shape *shape, const void *bytes);
/* Small numbers. With `has_specials`, also NaNs with payloads, infinities, zeros, denormals and huge ones. */
const struct array *trees_leaf(enum dtype dtype, const struct shape *shape, bool has_specials);
const struct array *trees_fold(const struct array *base, uint64_t rank, bool is_transposed,
                               bool has_magnitudes);
const struct array *trees_random(void);
/* What the CPU back end gives, or NULL with `trees_error` filled. */
const void *trees_expected(const struct array *array);
