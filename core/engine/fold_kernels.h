/* The inner loop of a fold, for each instruction set.
 *
 * An element's sum starts at zero and takes one fused multiply-add for each rank index in turn, and one more
 * adds it, scaled, to the weight. Each is rounded correctly, and lanes never mix, so the bytes depend neither
 * on the kernel nor on where a tile starts. Every NaN becomes the same one, since processors differ there. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Six rows of four vectors fill 24 of 32 registers with sums. */
enum { FOLD_TILE_ROWS = 6, FOLD_STRIP_COLUMNS = 64 };

/* weights += scale * left @ right, for FOLD_TILE_ROWS rows. Strides count floats. */
struct fold_tile {
    float *weights;
    size_t weights_stride;
    const float *left;
    size_t left_row_stride, left_rank_stride;
    const float *right; /* [strips][rank][FOLD_STRIP_COLUMNS] */
    size_t strips, rank;
    float scale;
};

struct fold_kernel {
    const char *name;
    bool (*is_supported)(void); /* NULL if every processor of the architecture has it */
    void (*run)(const struct fold_tile *tile);
};

extern const struct fold_kernel fold_avx512, fold_avx2, fold_neon, fold_portable;

/* Those of this architecture, fastest first, then NULL. */
extern const struct fold_kernel *const fold_kernels[];
const struct fold_kernel *fold_best_kernel(void);
