/* The parts of the CPU back end. */
#pragma once

#include "catalog/array.h"
#include "engine/work_item.h"

/* Intermediate results pass through blocks of this size, on the stack, which stay in the core's cache. */
enum { CPU_BLOCK_BYTES = 128 << 10 };
#define CPU_BLOCK(name) _Alignas(64) char(name)[CPU_BLOCK_BYTES]
/* Keeps a block out of the frame of a caller that may not need it. */
#define HOLDS_BLOCK __attribute__((noinline))

/* From this size on, a read per run costs less than a second copy. */
enum { DIRECT_RUN_BYTES = 16 << 10 };

array_reader cpu_read_view, cpu_read_concat, cpu_read_mean, cpu_read_fold;

/* Converts between any two castable types, or fails if a value is too large for fp16. */
bool cpu_convert(void *out, enum dtype to, const void *in, enum dtype from, size_t count,
                 struct error *error);
