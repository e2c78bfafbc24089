/* The arithmetic on one element, which defines the bytes that every kernel and back end must give. It
 * equals torch's on x86 for every bit pattern, down to which NaN comes out. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum {
    BF16_NAN_FROM_F32 = 0xFFFF,
    BF16_NAN_FROM_F16 = 0x7FC0,
    F32_MAGNITUDE = 0x7FFFFFFF,
    F32_INFINITY = 0x7F800000,
    F32_OVERFLOWS_F16 = 0x477FF000, /* 65520, the least that rounds to infinity */
};

static inline uint16_t element_f32_to_bf16(uint32_t bits, uint16_t nan)
{
    return (bits & F32_MAGNITUDE) > F32_INFINITY ? nan : (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

static inline uint32_t element_bf16_to_f32(uint16_t bits)
{
    return (uint32_t)bits << 16;
}

static inline bool element_overflows_f16(uint32_t bits)
{
    return (bits & F32_MAGNITUDE) >= F32_OVERFLOWS_F16 && (bits & F32_MAGNITUDE) < F32_INFINITY;
}

static inline uint32_t shift_to_nearest_even(uint32_t value, unsigned shift)
{
    return (value + (1U << (shift - 1)) - 1 + (value >> shift & 1)) >> shift;
}

static inline uint16_t element_f32_to_f16(uint32_t bits)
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

static inline uint32_t element_f16_to_f32(uint16_t bits)
{
    uint32_t sign = (uint32_t)(bits & 0x8000) << 16, exponent = bits >> 10 & 0x1F, mantissa = bits & 0x3FF;
    if (exponent == 0x1F)
        return sign | F32_INFINITY | (mantissa ? 0x400000 | mantissa << 13 : 0);
    if (exponent)
        return sign | (exponent + 112) << 23 | mantissa << 13;
    if (!mantissa)
        return sign;
    for (exponent = 113; !(mantissa & 0x400); exponent--)
        mantissa <<= 1;
    return sign | exponent << 23 | (mantissa & 0x3FF) << 13;
}
