/* Every fold kernel that this processor supports gives the bytes of the definition. It prints their names. It
 * needs no cmocka, so that it also builds for another architecture. */
#include "engine/fold_kernels.h"

#include "seeded.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum {
    MOST_RANK = 130,
    STRIPS = 3,
    COLUMNS = STRIPS * FOLD_STRIP_COLUMNS,
    WEIGHTS = FOLD_TILE_ROWS * COLUMNS
};

static float left[FOLD_TILE_ROWS * MOST_RANK], right[MOST_RANK * COLUMNS];
static union {
    float values[WEIGHTS];
    uint32_t bits[WEIGHTS];
} got, expected;

static void fill(float *values, size_t count, float size, bool has_oddities)
{
    static const uint32_t oddities[] = { 0x7F800000, 0xFF800000, 0xFFC12345, 0x7F800001,
                                         0x80000000, 1,          0x7F7FFFFF };
    for (size_t i = 0; i < count; i++) {
        values[i] = ((float)random_below(1 << 24) / (1 << 23) - 1) * size;
        if (has_oddities && !random_below(100))
            memcpy(&values[i], &oddities[random_below(sizeof oddities / sizeof *oddities)], sizeof *values);
    }
}

static float define(const struct fold_tile *tile, size_t row, size_t column)
{
    const float *strip = right + column / FOLD_STRIP_COLUMNS * tile->rank * FOLD_STRIP_COLUMNS;
    float sum = 0;
    for (size_t k = 0; k < tile->rank; k++)
        sum = fmaf(left[row * tile->left_row_stride + k * tile->left_rank_stride],
                   strip[k * FOLD_STRIP_COLUMNS + column % FOLD_STRIP_COLUMNS], sum);
    float result = fmaf(tile->scale, sum, tile->weights[row * COLUMNS + column]);
    return isnan(result) ? NAN : result;
}

static bool agrees(const struct fold_kernel *kernel, size_t rank)
{
    bool is_by_row = rank % 2, has_oddities = rank % 3 == 0;
    float size = rank % 7 == 0 ? 1e-20F : 1; /* whose products are subnormal */
    struct fold_tile tile = {
        got.values, COLUMNS, left,    is_by_row ? rank : 1, is_by_row ? 1 : FOLD_TILE_ROWS, right,
        STRIPS,     rank,    1.0F / 3
    };
    fill(left, FOLD_TILE_ROWS * rank, size, has_oddities);
    fill(right, rank * COLUMNS, size, has_oddities);
    fill(got.values, WEIGHTS, size * size, has_oddities);
    for (size_t i = 0; i < WEIGHTS; i++)
        expected.values[i] = define(&tile, i / COLUMNS, i % COLUMNS);
    kernel->run(&tile);
    return memcmp(got.bits, expected.bits, sizeof got.bits) == 0;
}

int main(void)
{
    for (const struct fold_kernel *const *kernel = fold_kernels; *kernel; kernel++) {
        if ((*kernel)->is_supported && !(*kernel)->is_supported())
            continue;
        puts((*kernel)->name);
        for (size_t rank = 1; rank <= MOST_RANK; rank += 1 + rank / 16)
            if (!agrees(*kernel, rank))
                return printf("differs at rank %zu\n", rank), 1;
    }
    return 0;
}
