/* What a fold's kernel works from, besides the weights: its two factors, and DoRA's gains. */
#pragma once

#include "catalog/array.h"
#include "engine/memo.h"

/* Some of one factor: for each of a run of the weight's rows or columns, a vector of `rank` floats. */
struct factor_block {
    float *values;
    size_t index_stride, rank_stride;
};

/* The factor that goes with `count` rows from `first`, and zeros up to a whole number of tiles. */
bool fold_read_left(const struct fold *fold, uint64_t first, uint64_t count, struct factor_block *block,
                    struct error *error);
/* For CLEANUP. */
void factor_block_free(const struct factor_block *block);

/* The other factor is cut by columns into panels that stay in a core's second-level cache. */
enum { FOLD_MOST_PANEL_COLUMNS = 1024 };
uint64_t fold_panel_columns(const struct fold *fold);
/* One panel, in the strips that a kernel reads. Give it to memo_release afterwards. */
const float *fold_acquire_panel(const struct fold *fold, uint64_t index, struct error *error);
/* A hint that the panels are no longer wanted. */
void fold_retire_panels(const struct fold *fold);

/* Scales `count` sums of one row, from `column` on, to DoRA's magnitudes. */
bool fold_apply_gains(const struct fold *fold, uint64_t row, uint64_t column, size_t count, float *sums,
                      struct error *error);
