/* What the kernel is told to do. One launch runs a table of operations, none of which reads what another
 * writes. Each works within a lane's memory, so its counts fit in 32 bits; addresses take 64. */
#pragma once

#include "base/dtype.h"
#include "base/limits.h"

#include <stdint.h>

/* A number, so that the host cannot follow it. */
typedef uint64_t gpu_address;

enum {
    GPU_BLOCK_THREADS = 256,
    /* In a fold, a thread keeps 8 by 4 sums in registers, and a warp's threads take neighbouring columns. */
    GPU_WARP_THREADS = 32,
    GPU_FOLD_THREAD_ROWS = 8,
    GPU_FOLD_THREAD_COLUMNS = 4,
    GPU_FOLD_BLOCK_ROWS = GPU_FOLD_THREAD_ROWS * GPU_BLOCK_THREADS / GPU_WARP_THREADS,
    GPU_FOLD_BLOCK_COLUMNS = GPU_FOLD_THREAD_COLUMNS * GPU_WARP_THREADS,
};

enum gpu_op_kind {
    GPU_COPY,     /* in[0], with `flipped_bits` inverted */
    GPU_GATHER,   /* in[0], through strides */
    GPU_SCATTER,  /* in[0], to rows that lie apart */
    GPU_CAST,     /* in[0]; raises the doubt if a value is too large for fp16, as all that round do */
    GPU_PLUS_ONE, /* in[0] */
    GPU_MEAN,     /* of the terms that lie end to end at in[0] */
    GPU_FOLD,     /* in[0] + scale * in[1] @ in[2], of [rows, rank] and [rank, columns] */
    GPU_GAINS,    /* DoRA's, for each row of in[0] and its magnitude in in[1] */
    GPU_SCALE,    /* the rows of in[0], by their gains in in[1] */
    GPU_SCAN,     /* raises the doubt if in[0] has a NaN or an infinity */
    GPU_COMPARE,  /* raises the doubt unless in[0], cast, is in[1] */
    GPU_TILES,    /* the struct tile_sums of in[0] and in[1]; `count` counts lanes */
};

struct gpu_op {
    gpu_address out, in[3];
    enum gpu_op_kind kind;
    enum dtype from, to; /* of in[0]; and of `out`, or of in[1] where two are compared */
    uint32_t element_bytes, count;
    uint32_t stage;               /* which of a batch's launches runs it */
    uint32_t first_block, blocks; /* within that launch */
    union {
        uint64_t flipped_bits;
        uint32_t terms;
        struct {
            uint32_t rank, sizes[MAX_DIMENSIONS], strides[MAX_DIMENSIONS];
        } gather;
        struct {
            uint32_t width, pitch;
        } scatter;
        struct {
            uint32_t rows, columns, rank;
            uint32_t skipped; /* the elements of the first row that come before the run */
            float scale;
        } fold;
    };
};
