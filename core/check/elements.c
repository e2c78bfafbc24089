#include "check/elements.h"

#include "engine/cast.h"
#include "engine/element.h"

#include <math.h>
#include <string.h>

#define LOAD(type, bytes, index)                                                                             \
    (*(type *)memcpy(&(type){ 0 }, (const char *)(bytes) + (index) * sizeof(type), sizeof(type)))

unsigned elements_parts(enum dtype dtype)
{
    return dtype == DTYPE_C64 || dtype == DTYPE_F4_PAIR ? 2 : 1;
}

static double from_f32_bits(uint32_t bits)
{
    return LOAD(float, &bits, 0);
}

static double small_float(unsigned bits, unsigned exponent_bits, unsigned mantissa_bits, int bias)
{
    unsigned one = 1U << mantissa_bits, exponent = bits >> mantissa_bits & ((1U << exponent_bits) - 1);
    double magnitude =
        ldexp(bits % one + (exponent ? one : 0), (exponent ? (int)exponent : 1) - bias - (int)mantissa_bits);
    return bits >> (exponent_bits + mantissa_bits) & 1 ? -magnitude : magnitude;
}

static double byte_value(enum dtype dtype, uint8_t bits)
{
    switch (dtype) {
    case DTYPE_I8:
        return (int8_t)bits;
    case DTYPE_F8_E5M2:
        return from_f32_bits(element_f16_to_f32((uint16_t)(bits << 8)));
    case DTYPE_F8_E4M3:
        return (bits & 0x7F) == 0x7F ? NAN : small_float(bits, 4, 3, 7);
    case DTYPE_F8_E4M3FNUZ:
        return bits == 0x80 ? NAN : small_float(bits, 4, 3, 8);
    case DTYPE_F8_E5M2FNUZ:
        return bits == 0x80 ? NAN : small_float(bits, 5, 2, 16);
    case DTYPE_F8_E8M0:
        return bits == 0xFF ? NAN : ldexp(1, bits - 127);
    default:
        return bits;
    }
}

double elements_value(enum dtype dtype, const void *bytes, size_t index)
{
    switch (dtype) {
    case DTYPE_F32:
    case DTYPE_C64:
        return LOAD(float, bytes, index);
    case DTYPE_F64:
        return LOAD(double, bytes, index);
    case DTYPE_BF16:
        return from_f32_bits(element_bf16_to_f32(LOAD(uint16_t, bytes, index)));
    case DTYPE_F16:
        return from_f32_bits(element_f16_to_f32(LOAD(uint16_t, bytes, index)));
    case DTYPE_I16:
        return LOAD(int16_t, bytes, index);
    case DTYPE_U16:
        return LOAD(uint16_t, bytes, index);
    case DTYPE_I32:
        return LOAD(int32_t, bytes, index);
    case DTYPE_U32:
        return LOAD(uint32_t, bytes, index);
    case DTYPE_I64:
        return (double)LOAD(int64_t, bytes, index);
    case DTYPE_U64:
        return (double)LOAD(uint64_t, bytes, index);
    case DTYPE_F4_PAIR:
        return small_float(LOAD(uint8_t, bytes, index / 2) >> index % 2 * 4 & 0xF, 2, 1, 1);
    default:
        return byte_value(dtype, LOAD(uint8_t, bytes, index));
    }
}

enum { LANES = 16, GROUP_WORDS = 4 * LANES };

/* Adding one to a field of all ones carries out of it, for every element in a word at once. */
VECTORISED static bool has_full_field(const loose_u32 *words, size_t groups, uint32_t fields)
{
    uint32_t lowest_bits = fields & ~(fields << 1), carries[LANES] = { 0 }, any = 0;
    for (const loose_u32 *end = words + groups * GROUP_WORDS; words < end; words += GROUP_WORDS)
        for (size_t lane = 0; lane < LANES; lane++)
            carries[lane] |= ((words[lane] & fields) + lowest_bits) |
                             ((words[lane + LANES] & fields) + lowest_bits) |
                             ((words[lane + 2 * LANES] & fields) + lowest_bits) |
                             ((words[lane + 3 * LANES] & fields) + lowest_bits);
    for (size_t lane = 0; lane < LANES; lane++)
        any |= carries[lane];
    return any & ~fields;
}

bool elements_may_be_special(enum dtype dtype, const void *bytes, size_t count)
{
    /* The bits that are all set in a NaN or an infinity. fp64's mask also meets the low half of a mantissa.
     */
    static const uint32_t masks[DTYPE_COUNT] = {
        [DTYPE_F32] = 0x7F800000,     [DTYPE_C64] = 0x7F800000,     [DTYPE_F64] = 0x7FF00000,
        [DTYPE_BF16] = 0x7F807F80,    [DTYPE_F16] = 0x7C007C00,     [DTYPE_F8_E5M2] = 0x7C7C7C7C,
        [DTYPE_F8_E4M3] = 0x7F7F7F7F, [DTYPE_F8_E8M0] = 0x7F7F7F7F,
    };
    if (!masks[dtype])
        return dtype == DTYPE_F8_E4M3FNUZ || dtype == DTYPE_F8_E5M2FNUZ;
    uint32_t rest[GROUP_WORDS] = { 0 };
    size_t size = count * dtype_size(dtype), groups = size / sizeof rest;
    memcpy(rest, (const char *)bytes + groups * sizeof rest, size % sizeof rest);
    return has_full_field(bytes, groups, masks[dtype]) || has_full_field(rest, 1, masks[dtype]);
}
