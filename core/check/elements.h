/* Elements of every type as numbers. */
#pragma once

#include "base/dtype.h"

#include <stdint.h>

/* How many real numbers an element holds: two for a complex number, or for a pair of 4-bit ones. */
unsigned elements_parts(enum dtype dtype);
/* The real number at `index`, which counts parts. Exact, except for integers past 2^53. */
double elements_value(enum dtype dtype, const void *bytes, size_t index);

/* A fast test. If it is false, none of the elements is NaN or infinite. */
bool elements_may_be_special(enum dtype dtype, const void *bytes, size_t count);

/* For loops that the compiler vectorises. They give the same results with every instruction set. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_THREAD__)
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORISED
#endif
