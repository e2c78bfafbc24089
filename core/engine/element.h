/* The arithmetic on one element, which defines the bytes that every kernel and back end must give. A
 * cast equals torch's on x86 for every bit pattern, down to which NaN comes out. */
#pragma once

#include "base/dtype.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

/* Marks what the GPU's kernel compiles too. */
#ifdef __CUDACC__
#define ELEMENT static __device__ __forceinline__
#else
#define ELEMENT static inline
#endif

enum {
    BF16_NAN_FROM_F32 = 0xFFFF,
    BF16_NAN_FROM_F16 = 0x7FC0,
    F32_MAGNITUDE = 0x7FFFFFFF,
    F32_INFINITY = 0x7F800000,
    F32_QUIET = 0x400000,
    F32_NAN = F32_INFINITY | F32_QUIET,
    F32_OVERFLOWS_F16 = 0x477FF000, /* 65520, the least that rounds to infinity */
};

ELEMENT uint16_t element_f32_to_bf16(uint32_t bits, uint16_t nan)
{
    return (bits & F32_MAGNITUDE) > F32_INFINITY ? nan : (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

ELEMENT uint32_t element_bf16_to_f32(uint16_t bits)
{
    return (uint32_t)bits << 16;
}

ELEMENT bool element_overflows_f16(uint32_t bits)
{
    return (bits & F32_MAGNITUDE) >= F32_OVERFLOWS_F16 && (bits & F32_MAGNITUDE) < F32_INFINITY;
}

ELEMENT uint32_t shift_to_nearest_even(uint32_t value, unsigned shift)
{
    return (value + (1U << (shift - 1)) - 1 + (value >> shift & 1)) >> shift;
}

ELEMENT uint16_t element_f32_to_f16(uint32_t bits)
{
    uint32_t sign = bits >> 16 & 0x8000, magnitude = bits & F32_MAGNITUDE, exponent = magnitude >> 23;
    if (magnitude > F32_INFINITY)
        return (uint16_t)(sign | 0x7E00 | (magnitude >> 13 & 0x3FF));
    if (magnitude >= F32_OVERFLOWS_F16)
        return (uint16_t)(sign | 0x7C00);
    if (exponent > 112)
        return (uint16_t)(sign | shift_to_nearest_even(magnitude - (112U << 23), 13));
    if (exponent < 102)
        return (uint16_t)sign;
    return (uint16_t)(sign | shift_to_nearest_even((magnitude & 0x7FFFFF) | 0x800000, 126 - exponent));
}

ELEMENT uint32_t element_f16_to_f32(uint16_t bits)
{
    uint32_t sign = (uint32_t)(bits & 0x8000) << 16, exponent = bits >> 10 & 0x1F, mantissa = bits & 0x3FF;
    if (exponent == 0x1F)
        return sign | F32_INFINITY | (mantissa ? F32_QUIET | mantissa << 13 : 0);
    if (exponent)
        return sign | (exponent + 112) << 23 | mantissa << 13;
    if (!mantissa)
        return sign;
    for (exponent = 113; !(mantissa & 0x400); exponent--)
        mantissa <<= 1;
    return sign | exponent << 23 | (mantissa & 0x3FF) << 13;
}

/* Any castable type to fp32. */
ELEMENT uint32_t element_widen(enum dtype from, uint32_t bits)
{
    return from == DTYPE_F32   ? bits
           : from == DTYPE_F16 ? element_f16_to_f32((uint16_t)bits)
                               : element_bf16_to_f32((uint16_t)bits);
}

ELEMENT uint32_t element_convert(enum dtype to, enum dtype from, uint32_t bits)
{
    if (to == from)
        return bits;
    uint32_t wide = element_widen(from, bits);
    if (to == DTYPE_BF16)
        return element_f32_to_bf16(wide, from == DTYPE_F16 ? BF16_NAN_FROM_F16 : BF16_NAN_FROM_F32);
    return to == DTYPE_F16 ? element_f32_to_f16(wide) : wide;
}

ELEMENT float element_number(uint32_t bits)
{
    float number;
    memcpy(&number, &bits, sizeof number);
    return number;
}

ELEMENT uint32_t element_bits(float number)
{
    uint32_t bits;
    memcpy(&bits, &number, sizeof bits);
    return bits;
}

/* Which NaN a sum or a product gives differs between processors, so a result keeps only one. */
ELEMENT uint32_t element_result(float number)
{
    return (element_bits(number) & F32_MAGNITUDE) > F32_INFINITY ? (uint32_t)F32_NAN : element_bits(number);
}

ELEMENT uint32_t element_plus_one(uint32_t bits)
{
    return (bits & F32_MAGNITUDE) > F32_INFINITY ? bits | F32_QUIET : element_bits(element_number(bits) + 1);
}

ELEMENT uint32_t element_mean(float sum, float terms)
{
    return element_result(sum / terms);
}

/* DoRA scales an output's weights by its gain. Their squares are added in the order of the elements. */
ELEMENT double element_add_square(double squares, float weight)
{
    return squares + (double)weight * weight;
}

ELEMENT float element_gain(float magnitude, double squares)
{
    return magnitude / (float)sqrt(squares);
}
