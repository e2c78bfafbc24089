#include "check/change.h"

#include "base/shape.h"
#include "check/elements.h"
#include "engine/cast.h"
#include "engine/element.h"

#include <math.h>
#include <string.h>

/* A lane sums 128 squares in fp32, which keeps five digits or more. */
enum { LANES = 16, TILE_ELEMENTS = 2048 };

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

/* Magnitudes are kept as bits, which order as the numbers do and put NaN on top. */
struct lanes {
    float squares[LANES], first_squares[LANES];
    int32_t largest[LANES], largest_first[LANES], changed[LANES];
};

union f32_bits {
    float number;
    int32_t bits;
};

static inline int32_t magnitude_bits(float number)
{
    return (union f32_bits){ .number = number }.bits & F32_MAGNITUDE;
}

static inline int32_t larger(int32_t a, int32_t b)
{
    return a > b ? a : b;
}

static inline void add_to_lane(struct lanes *lanes, size_t lane, float first, float second)
{
    float difference = second - first;
    lanes->squares[lane] += difference * difference;
    lanes->first_squares[lane] += first * first;
    lanes->largest[lane] = larger(lanes->largest[lane], magnitude_bits(difference));
    lanes->largest_first[lane] = larger(lanes->largest_first[lane], magnitude_bits(first));
    lanes->changed[lane] += magnitude_bits(difference) != 0;
}

/* Each lane sums by itself, in order, so the width of the machine's vectors changes nothing. */
VECTORISED static struct lanes sum_f32_tile(const float *first, const float *second)
{
    struct lanes lanes = { 0 };
    for (size_t row = 0; row < TILE_ELEMENTS; row += LANES)
        for (size_t lane = 0; lane < LANES; lane++)
            add_to_lane(&lanes, lane, first[row + lane], second[row + lane]);
    return lanes;
}

static inline float from_high_half(uint32_t word)
{
    return (union f32_bits){ .bits = (int32_t)(word & 0xFFFF0000) }.number;
}

/* The usual type needs no pass to widen it: a word holds two elements, a shift and a mask away. */
VECTORISED static struct lanes sum_bf16_tile(const loose_u32 *first, const loose_u32 *second)
{
    struct lanes lanes = { 0 };
    for (size_t row = 0; row < TILE_ELEMENTS / 2; row += LANES)
        for (size_t lane = 0; lane < LANES; lane++) {
            uint32_t a = first[row + lane], b = second[row + lane];
            add_to_lane(&lanes, lane, from_high_half(a << 16), from_high_half(b << 16));
            add_to_lane(&lanes, lane, from_high_half(a), from_high_half(b));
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

/* False, with nothing added, if the tile needs more range than fp32 has. */
static bool measure_tile(struct change *change, struct operand first, struct operand second)
{
    _Alignas(64) float first_room[TILE_ELEMENTS], second_room[TILE_ELEMENTS];
    struct lanes lanes = first.dtype == DTYPE_BF16 && second.dtype == DTYPE_BF16
                             ? sum_bf16_tile(first.bytes, second.bytes)
                             : sum_f32_tile(widen(first, first_room), widen(second, second_room));
    struct change tile = { 0 };
    int32_t largest = 0, largest_first = 0;
    for (size_t lane = 0; lane < LANES; lane++) {
        largest = larger(largest, lanes.largest[lane]);
        largest_first = larger(largest_first, lanes.largest_first[lane]);
        tile.changed += (uint64_t)lanes.changed[lane];
        tile.squares += lanes.squares[lane];
        tile.first_squares += lanes.first_squares[lane];
    }
    if (!squares_well_in_f32(largest) || !squares_well_in_f32(largest_first))
        return false;
    tile.largest = (union f32_bits){ .bits = largest }.number;
    change_add(change, &tile);
    return true;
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
