/* The work of one thread of the kernel. It is C as well as CUDA, and no thread depends on another, so the
 * tests run this same source on the CPU. It must be compiled without fusing multiplications and additions. */
#pragma once

#include "engine/tile_sums.h"
#include "gpu/op.h"

#ifdef __CUDACC__
#define UNROLLED _Pragma("unroll")
#define PARTLY_UNROLLED _Pragma("unroll 4")
#else
#define UNROLLED
#define PARTLY_UNROLLED
#endif

#define AT(type, address) ((type *)(uintptr_t)(address)) /* NOLINT(performance-no-int-to-ptr) */

ELEMENT uint64_t load_bits(gpu_address address, uint32_t bytes, uint32_t index)
{
    return bytes == 2   ? AT(uint16_t, address)[index]
           : bytes == 4 ? AT(uint32_t, address)[index]
           : bytes == 1 ? AT(uint8_t, address)[index]
                        : AT(uint64_t, address)[index];
}

ELEMENT void store_bits(gpu_address address, uint32_t bytes, uint32_t index, uint64_t bits)
{
    if (bytes == 2)
        AT(uint16_t, address)[index] = (uint16_t)bits;
    else if (bytes == 4)
        AT(uint32_t, address)[index] = (uint32_t)bits;
    else if (bytes == 1)
        AT(uint8_t, address)[index] = (uint8_t)bits;
    else
        AT(uint64_t, address)[index] = bits;
}

ELEMENT uint32_t load_castable(gpu_address address, enum dtype dtype, uint32_t index)
{
    return dtype == DTYPE_F32 ? AT(uint32_t, address)[index] : AT(uint16_t, address)[index];
}

ELEMENT float load_number(gpu_address address, enum dtype dtype, uint32_t index)
{
    return element_number(element_widen(dtype, load_castable(address, dtype, index)));
}

/* Returns whether the value is too large for fp16. */
ELEMENT bool store_cast(gpu_address address, enum dtype to, uint32_t index, enum dtype from, uint32_t bits)
{
    store_bits(address, to == DTYPE_F32 ? 4 : 2, index, element_convert(to, from, bits));
    return to == DTYPE_F16 && element_overflows_f16(element_widen(from, bits));
}

ELEMENT uint32_t gather_index(const struct gpu_op *op, uint32_t index)
{
    uint32_t from = 0;
    for (uint32_t d = op->gather.rank; d-- > 0; index /= op->gather.sizes[d])
        from += index % op->gather.sizes[d] * op->gather.strides[d];
    return from;
}

ELEMENT uint32_t mean_of(const struct gpu_op *op, uint32_t index)
{
    float sum = load_number(op->in[0], DTYPE_F32, index);
    for (uint32_t term = 1; term < op->terms; term++)
        sum += load_number(op->in[0], DTYPE_F32, term * op->count + index);
    return element_mean(sum, (float)op->terms);
}

ELEMENT uint32_t gain_of(const struct gpu_op *op, uint32_t row)
{
    gpu_address weights = op->in[0];
    double squares = 0;
    for (uint32_t at = row * op->fold.columns, end = at + op->fold.columns; at < end; at++)
        squares = element_add_square(squares, load_number(weights, DTYPE_F32, at));
    return element_bits(element_gain(load_number(op->in[1], DTYPE_F32, row), squares));
}

ELEMENT uint32_t scaled_weight(const struct gpu_op *op, uint32_t index)
{
    uint32_t at = op->fold.skipped + index;
    return element_result(load_number(op->in[0], DTYPE_F32, at) *
                          load_number(op->in[1], DTYPE_F32, at / op->fold.columns));
}

ELEMENT void sum_lane(const struct gpu_op *op, uint32_t tile, uint32_t lane)
{
    uint32_t group = op->from == DTYPE_BF16 && op->to == DTYPE_BF16 ? 2 : 1;
    struct tile_sums own, *out = AT(struct tile_sums, op->out) + tile;
    own.squares[0] = own.first_squares[0] = 0;
    own.largest[0] = own.largest_first[0] = own.changed[0] = 0;
    for (uint32_t row = lane * group; row < TILE_ELEMENTS; row += TILE_LANES * group)
        for (uint32_t at = tile * TILE_ELEMENTS + row, end = at + group; at < end; at++)
            tile_add(&own, 0, load_number(op->in[0], op->from, at), load_number(op->in[1], op->to, at));
    out->squares[lane] = own.squares[0];
    out->first_squares[lane] = own.first_squares[0];
    out->largest[lane] = own.largest[0];
    out->largest_first[lane] = own.largest_first[0];
    out->changed[lane] = own.changed[0];
}

/* These three return whether to raise the doubt. */
ELEMENT bool run_element(const struct gpu_op *op, uint32_t i)
{
    gpu_address out = op->out, in = op->in[0];
    uint32_t bytes = op->element_bytes;
    switch (op->kind) {
    case GPU_COPY:
        store_bits(out, bytes, i, load_bits(in, bytes, i) ^ op->flipped_bits);
        break;
    case GPU_GATHER:
        store_bits(out, bytes, i, load_bits(in, bytes, gather_index(op, i)));
        break;
    case GPU_SCATTER:
        store_bits(out, bytes, i / op->scatter.width * op->scatter.pitch + i % op->scatter.width,
                   load_bits(in, bytes, i));
        break;
    case GPU_CAST:
        return store_cast(out, op->to, i, op->from, load_castable(in, op->from, i));
    case GPU_PLUS_ONE:
        AT(uint32_t, out)[i] = element_plus_one(AT(uint32_t, in)[i]);
        break;
    case GPU_MEAN:
        AT(uint32_t, out)[i] = mean_of(op, i);
        break;
    case GPU_GAINS:
        AT(uint32_t, out)[i] = gain_of(op, i);
        break;
    case GPU_SCALE:
        return store_cast(out, op->to, i, DTYPE_F32, scaled_weight(op, i));
    case GPU_SCAN:
        return magnitude_bits(load_number(in, op->from, i)) >= F32_INFINITY;
    case GPU_COMPARE:
        return element_convert(op->to, op->from, load_castable(in, op->from, i)) !=
               load_castable(op->in[1], op->to, i);
    case GPU_TILES:
        sum_lane(op, i / TILE_LANES, i % TILE_LANES);
        break;
    case GPU_FOLD:
        break;
    }
    return false;
}

ELEMENT uint32_t at_most(uint32_t value, uint32_t most)
{
    return value < most ? value : most;
}

/* The sums are those of engine/fold_kernels.h. Past an edge, a thread repeats the last row or column and
 * stores nothing. */
ELEMENT bool run_fold(const struct gpu_op *op, uint32_t block, uint32_t thread)
{
    enum { ROWS = GPU_FOLD_THREAD_ROWS, COLUMNS = GPU_FOLD_THREAD_COLUMNS };
    uint32_t rows = op->fold.rows, columns = op->fold.columns, rank = op->fold.rank;
    uint32_t across = (columns + GPU_FOLD_BLOCK_COLUMNS - 1) / GPU_FOLD_BLOCK_COLUMNS;
    uint32_t row = block / across * GPU_FOLD_BLOCK_ROWS + thread / GPU_WARP_THREADS * ROWS;
    uint32_t column = block % across * GPU_FOLD_BLOCK_COLUMNS + thread % GPU_WARP_THREADS;
    if (row >= rows || column >= columns)
        return false;

    const float *left[ROWS], *right[COLUMNS];
    float sums[ROWS][COLUMNS] = { { 0 } };
    UNROLLED
    for (uint32_t r = 0; r < ROWS; r++)
        left[r] = AT(const float, op->in[1]) + at_most(row + r, rows - 1) * rank;
    UNROLLED
    for (uint32_t c = 0; c < COLUMNS; c++)
        right[c] = AT(const float, op->in[2]) + at_most(column + c * GPU_WARP_THREADS, columns - 1);
    PARTLY_UNROLLED
    for (uint32_t k = 0; k < rank; k++) {
        float factors[ROWS];
        UNROLLED
        for (uint32_t r = 0; r < ROWS; r++)
            factors[r] = *left[r]++;
        UNROLLED
        for (uint32_t c = 0; c < COLUMNS; right[c++] += columns) {
            UNROLLED
            for (uint32_t r = 0; r < ROWS; r++)
                sums[r][c] = fmaf(factors[r], *right[c], sums[r][c]);
        }
    }

    /* A loop over the sums as they lie in registers would repeat the code of the casts for each. */
    float finished[ROWS * COLUMNS];
    memcpy(finished, sums, sizeof finished);
    bool is_doubted = false;
    for (uint32_t i = 0; i < ROWS * COLUMNS; i++) {
        uint32_t own_column = column + i % COLUMNS * GPU_WARP_THREADS;
        uint32_t at =
            (row + i / COLUMNS) * columns + own_column - op->fold.skipped; /* wraps before the run */
        if (own_column >= columns || at >= op->count)
            continue;
        float weight = fmaf(op->fold.scale, finished[i], load_number(op->in[0], op->from, at));
        is_doubted |= store_cast(op->out, op->to, at, DTYPE_F32, element_result(weight));
    }
    return is_doubted;
}

ELEMENT bool kernel_run_thread(const struct gpu_op *ops, uint32_t count, uint32_t block, uint32_t thread)
{
    uint32_t low = 0;
    for (uint32_t high = count - 1; low < high;) {
        uint32_t middle = high - (high - low) / 2;
        if (ops[middle].first_block <= block)
            low = middle;
        else
            high = middle - 1;
    }
    const struct gpu_op *op = &ops[low];
    block -= op->first_block;
    if (op->kind == GPU_FOLD)
        return run_fold(op, block, thread);
    bool is_doubted = false;
    for (uint32_t i = block * GPU_BLOCK_THREADS + thread; i < op->count; i += op->blocks * GPU_BLOCK_THREADS)
        is_doubted |= run_element(op, i);
    return is_doubted;
}
