/* The body of every fold kernel. The file that includes it first defines TARGET, the type `lanes`, VECTORS
 * (how many of those a row of sums may keep in registers), and the four lanes_ operations. */
#pragma once

#include "engine/fold_kernels.h"

#define UNROLLED _Pragma("GCC unroll 8")

enum { LANES = sizeof(lanes) / 4, BLOCK_COLUMNS = VECTORS * LANES };

TARGET static inline void update_block(const struct fold_tile *tile, float *weights, const float *right)
{
    lanes sums[FOLD_TILE_ROWS][VECTORS];
    UNROLLED
    for (size_t row = 0; row < FOLD_TILE_ROWS; row++) {
        UNROLLED
        for (size_t v = 0; v < VECTORS; v++)
            sums[row][v] = lanes_repeat(0);
    }
    const float *left = tile->left;
    for (size_t k = 0; k < tile->rank; k++, left += tile->left_rank_stride, right += FOLD_STRIP_COLUMNS) {
        UNROLLED
        for (size_t row = 0; row < FOLD_TILE_ROWS; row++) {
            lanes factor = lanes_repeat(left[row * tile->left_row_stride]);
            UNROLLED
            for (size_t v = 0; v < VECTORS; v++)
                sums[row][v] = lanes_fma(factor, lanes_load(right + v * LANES), sums[row][v]);
        }
    }
    lanes scale = lanes_repeat(tile->scale);
    UNROLLED
    for (size_t row = 0; row < FOLD_TILE_ROWS; row++, weights += tile->weights_stride) {
        UNROLLED
        for (size_t v = 0; v < VECTORS; v++)
            lanes_store_one_nan(weights + v * LANES,
                                lanes_fma(scale, sums[row][v], lanes_load(weights + v * LANES)));
    }
}

TARGET static void update_tile(const struct fold_tile *given)
{
    const struct fold_tile tile = *given; /* or each store would make the compiler load it again */
    for (size_t strip = 0; strip < tile.strips; strip++)
        for (size_t column = 0; column < FOLD_STRIP_COLUMNS; column += BLOCK_COLUMNS)
            update_block(&tile, tile.weights + strip * FOLD_STRIP_COLUMNS + column,
                         tile.right + strip * tile.rank * FOLD_STRIP_COLUMNS + column);
}
