/* The sums from which diff tells how two tiles of elements differ. Each lane takes its elements in order:
 * every sixteenth, or every sixteenth pair where both sides are bf16. So every device gives the same sums. */
#pragma once

#include "engine/element.h"

/* A lane sums 128 squares in fp32, which keeps five digits or more. */
enum { TILE_LANES = 16, TILE_ELEMENTS = 2048 };

/* Magnitudes are kept as bits, which order as the numbers do and put NaN on top. */
struct tile_sums {
    float squares[TILE_LANES], first_squares[TILE_LANES];
    int32_t largest[TILE_LANES], largest_first[TILE_LANES], changed[TILE_LANES];
};

ELEMENT int32_t magnitude_bits(float number)
{
    return (int32_t)(element_bits(number) & F32_MAGNITUDE);
}

ELEMENT int32_t larger(int32_t a, int32_t b)
{
    return a > b ? a : b;
}

ELEMENT void tile_add(struct tile_sums *lanes, size_t lane, float first, float second)
{
    float difference = second - first;
    lanes->squares[lane] += difference * difference;
    lanes->first_squares[lane] += first * first;
    lanes->largest[lane] = larger(lanes->largest[lane], magnitude_bits(difference));
    lanes->largest_first[lane] = larger(lanes->largest_first[lane], magnitude_bits(first));
    lanes->changed[lane] += magnitude_bits(difference) != 0;
}
