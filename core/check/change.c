#include "check/change.h"

#include "base/shape.h"
#include "check/elements.h"
#include "engine/cast.h"

#include <math.h>
#include <string.h>

void change_add(struct change *total, const struct change *part)
{
    total->changed += part->changed;
    total->not_finite += part->not_finite;
    total->largest = fmax(total->largest, part->largest);
    total->squares += part->squares;
    total->first_squares += part->first_squares;
}

double change_relative(const struct change *change)
{
    if (!change->changed)
        return 0;
    double relative = sqrt(change->squares) / sqrt(change->first_squares);
    return change->not_finite || isnan(relative) ? INFINITY : relative;
}

/* A double cannot tell large integers apart. */
static double integer_distance(struct operand first, struct operand second, size_t index)
{
    uint64_t a, b, sign = first.dtype == DTYPE_I64 ? UINT64_C(1) << 63 : 0;
    memcpy(&a, (const char *)first.bytes + index * sizeof a, sizeof a);
    memcpy(&b, (const char *)second.bytes + index * sizeof b, sizeof b);
    return (double)(max_u64(a ^ sign, b ^ sign) - min_u64(a ^ sign, b ^ sign));
}

static void measure_exactly(struct change *change, struct operand first, struct operand second, size_t count)
{
    bool are_large = first.dtype == second.dtype && (first.dtype == DTYPE_I64 || first.dtype == DTYPE_U64);
    for (size_t i = 0; i < count * elements_parts(first.dtype); i++) {
        double a = elements_value(first.dtype, first.bytes, i),
               b = elements_value(second.dtype, second.bytes, i);
        if (!isfinite(a) || !isfinite(b)) {
            bool differs = a != b && !(isnan(a) && isnan(b));
            change->changed += differs;
            change->not_finite += differs;
            continue;
        }
        double distance = are_large ? integer_distance(first, second, i) : fabs(b - a);
        change->changed += distance != 0;
        change->largest = distance > change->largest ? distance : change->largest;
        change->squares += distance * distance;
        change->first_squares += a * a;
    }
}

/* Each lane sums by itself, in order, so the width of the machine's vectors changes nothing. */
VECTORISED static struct tile_sums sum_f32_tile(const float *first, const float *second)
{
    struct tile_sums lanes = { 0 };
    for (size_t row = 0; row < TILE_ELEMENTS; row += TILE_LANES)
        for (size_t lane = 0; lane < TILE_LANES; lane++)
            tile_add(&lanes, lane, first[row + lane], second[row + lane]);
    return lanes;
}

static inline float from_high_half(uint32_t word)
{
    return element_number(word & 0xFFFF0000);
}

/* The usual type needs no pass to widen it: a word holds two elements, a shift and a mask away. */
VECTORISED static struct tile_sums sum_bf16_tile(const loose_u32 *first, const loose_u32 *second)
{
    struct tile_sums lanes = { 0 };
    for (size_t row = 0; row < TILE_ELEMENTS / 2; row += TILE_LANES)
        for (size_t lane = 0; lane < TILE_LANES; lane++) {
            uint32_t a = first[row + lane], b = second[row + lane];
            tile_add(&lanes, lane, from_high_half(a << 16), from_high_half(b << 16));
            tile_add(&lanes, lane, from_high_half(a), from_high_half(b));
        }
    return lanes;
}

static bool squares_well_in_f32(int32_t bits)
{
    return !bits || (bits > magnitude_bits(0x1p-50F) && bits < magnitude_bits(0x1p50F));
}

static const float *widen(struct operand operand, float *room)
{
    if (operand.dtype == DTYPE_F32)
        return operand.bytes;
    cast_elements(cast_best_kernels(), room, DTYPE_F32, operand.bytes, operand.dtype, TILE_ELEMENTS);
    return room;
}

bool change_add_tile(struct change *change, const struct tile_sums *lanes)
{
    struct change tile = { 0 };
    int32_t largest = 0, largest_first = 0;
    for (size_t lane = 0; lane < TILE_LANES; lane++) {
        largest = larger(largest, lanes->largest[lane]);
        largest_first = larger(largest_first, lanes->largest_first[lane]);
        tile.changed += (uint64_t)lanes->changed[lane];
        tile.squares += lanes->squares[lane];
        tile.first_squares += lanes->first_squares[lane];
    }
    if (!squares_well_in_f32(largest) || !squares_well_in_f32(largest_first))
        return false;
    tile.largest = element_number((uint32_t)largest);
    change_add(change, &tile);
    return true;
}

static bool measure_tile(struct change *change, struct operand first, struct operand second)
{
    _Alignas(64) float first_room[TILE_ELEMENTS], second_room[TILE_ELEMENTS];
    struct tile_sums lanes = first.dtype == DTYPE_BF16 && second.dtype == DTYPE_BF16
                                 ? sum_bf16_tile(first.bytes, second.bytes)
                                 : sum_f32_tile(widen(first, first_room), widen(second, second_room));
    return change_add_tile(change, &lanes);
}

static struct operand skip(struct operand operand, size_t count)
{
    return (struct operand){ operand.dtype, (const char *)operand.bytes + count * dtype_size(operand.dtype) };
}

void change_measure(struct change *change, struct operand first, struct operand second, size_t count)
{
    bool fit_f32 = dtype_is_castable(first.dtype) && dtype_is_castable(second.dtype);
    for (size_t done = 0; done < count; done += TILE_ELEMENTS) {
        size_t step = min_u64(TILE_ELEMENTS, count - done);
        if (!fit_f32 || step < TILE_ELEMENTS || !measure_tile(change, skip(first, done), skip(second, done)))
            measure_exactly(change, skip(first, done), skip(second, done), step);
    }
}
