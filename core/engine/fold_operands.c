#include "engine/fold_operands.h"

#include "engine/cpu.h"
#include "engine/element.h"
#include "engine/fold_kernels.h"

#include <stdlib.h>
#include <string.h>

enum { PANEL_FLOATS = 128 << 10, ROWS_PER_GAIN_BLOCK = 48, NORM_RUN_FLOATS = 256 << 10 };
enum { MEMO_PANEL, MEMO_GAINS };

void factor_block_free(const struct factor_block *block)
{
    free(block->values);
}

/* Keeps the factor's own layout: B holds a vector for each output, and A a row for each rank index. */
static bool read_factor(const struct fold *fold, bool is_up, uint64_t first, uint64_t count, uint64_t room,
                        struct factor_block *block, struct error *error)
{
    const struct array *down = fold->update.down;
    uint64_t rank = fold->rank, inputs = down->count / rank;
    *block = (struct factor_block){ calloc(room * rank, sizeof(float)), is_up ? rank : 1, is_up ? 1 : room };
    if (!block->values)
        return error_no_memory(error);
    if (is_up)
        return cpu_read(fold->update.up, first * rank, count * rank, block->values, error);
    if (count == inputs && count == room)
        return cpu_read(down, 0, down->count, block->values, error);
    for (uint64_t k = 0; k < rank; k++)
        if (!cpu_read(down, k * inputs + first, count, block->values + k * room, error))
            return false;
    return true;
}

bool fold_read_left(const struct fold *fold, uint64_t first, uint64_t count, struct factor_block *block,
                    struct error *error)
{
    uint64_t room = divide_up(count, FOLD_TILE_ROWS) * FOLD_TILE_ROWS;
    return read_factor(fold, !fold->update.is_transposed, first, count, room, block, error);
}

uint64_t fold_panel_columns(const struct fold *fold)
{
    uint64_t strips = max_u64(PANEL_FLOATS / FOLD_STRIP_COLUMNS / fold->rank, 1);
    strips = min_u64(strips, divide_up(fold->columns, FOLD_STRIP_COLUMNS));
    return min_u64(strips * FOLD_STRIP_COLUMNS, FOLD_MOST_PANEL_COLUMNS);
}

static void copy_strip_row(float *out, const float *in, size_t stride)
{
    if (stride == 1)
        memcpy(out, in, FOLD_STRIP_COLUMNS * sizeof *out);
    else
        for (size_t i = 0; i < FOLD_STRIP_COLUMNS; i++)
            out[i] = in[i * stride];
}

static bool make_panel(const void *context, uint64_t index, float *out, struct error *error)
{
    const struct fold *fold = context;
    uint64_t room = fold_panel_columns(fold), first = index * room;
    CLEANUP(factor_block_free) struct factor_block right = { 0 };
    if (!read_factor(fold, fold->update.is_transposed, first, min_u64(room, fold->columns - first), room,
                     &right, error))
        return false;
    for (uint64_t column = 0; column < room; column += FOLD_STRIP_COLUMNS)
        for (uint64_t k = 0; k < fold->rank; k++, out += FOLD_STRIP_COLUMNS)
            copy_strip_row(out, right.values + column * right.index_stride + k * right.rank_stride,
                           right.index_stride);
    return true;
}

const float *fold_acquire_panel(const struct fold *fold, uint64_t index, struct error *error)
{
    return memo_acquire((struct memo_key){ fold->serial, MEMO_PANEL, index },
                        fold_panel_columns(fold) * fold->rank, make_panel, fold, error);
}

void fold_retire_panels(const struct fold *fold)
{
    memo_retire(fold->serial, MEMO_PANEL);
}

/* An output is a row, or else a column, whose norm needs every row; so those are all found at once. */
static uint64_t gain_block_outputs(const struct fold *fold)
{
    return fold->update.is_transposed ? fold->columns : ROWS_PER_GAIN_BLOCK;
}

/* Adds each output's squares in the order of the elements, which no kernel or read can change. */
static bool sum_squares(const struct fold *fold, uint64_t first_row, uint64_t rows, double *squares,
                        struct arena *scratch, struct error *error)
{
    uint64_t count = rows * fold->columns, row = 0, column = 0;
    float *run = arena_array(scratch, min_u64(count, NORM_RUN_FLOATS), sizeof *run, error);
    for (uint64_t done = 0, step; done < count; done += step) {
        step = min_u64(count - done, NORM_RUN_FLOATS);
        if (!run || !cpu_read(fold->unscaled, first_row * fold->columns + done, step, run, error))
            return false;
        for (uint64_t i = 0; i < step; i++) {
            double *sum = &squares[fold->update.is_transposed ? column : row];
            *sum = element_add_square(*sum, run[i]);
            if (++column == fold->columns) {
                column = 0;
                row++;
            }
        }
    }
    return true;
}

static bool make_gains(const void *context, uint64_t index, float *out, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    const struct fold *fold = context;
    const struct array *magnitudes = fold->update.magnitudes;
    uint64_t first = index * gain_block_outputs(fold);
    uint64_t count = min_u64(gain_block_outputs(fold), magnitudes->count - first);
    double *squares = arena_array(&scratch, count, sizeof *squares, error);
    if (!squares || !cpu_read(magnitudes, first, count, out, error) ||
        !sum_squares(fold, first, fold->update.is_transposed ? fold->rows : count, squares, &scratch, error))
        return false;
    for (uint64_t i = 0; i < count; i++)
        out[i] = element_gain(out[i], squares[i]);
    return true;
}

bool fold_apply_gains(const struct fold *fold, uint64_t row, uint64_t column, size_t count, float *sums,
                      struct error *error)
{
    bool by_column = fold->update.is_transposed;
    uint64_t output = by_column ? column : row, block_outputs = gain_block_outputs(fold);
    struct memo_key key = { fold->serial, MEMO_GAINS, output / block_outputs };
    CLEANUP(memo_release) const float *gains = memo_acquire(key, block_outputs, make_gains, fold, error);
    if (!gains)
        return false;
    const float *gain = gains + output % block_outputs;
    for (size_t i = 0; i < count; i++, gain += by_column)
        sums[i] = element_number(element_result(sums[i] * *gain));
    return true;
}
