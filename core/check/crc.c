/* libdeflate uses wide carry-less multiplies only from 1.20 on, and without them the CRC takes longer than
 * reading a cached file. */
#include "check/crc.h"

#include <libdeflate.h>

#ifdef __x86_64__
#include <immintrin.h>

enum { ROW_BYTES = 256 };

/* x^(2048 - 32) and x^(2048 + 32) modulo the polynomial, reflected. They move 128 bits on by one row. */
#define ROW_FACTORS _mm_set_epi64x(0x1322D1430, 0x11542778A)

/* These two fold whole rows into one that has the same CRC, and leave that to libdeflate. */
__attribute__((target("avx512f,vpclmulqdq"))) static uint32_t fold_avx512(uint32_t crc, const __m512i *in,
                                                                          size_t rows)
{
    enum { VECTORS = ROW_BYTES / sizeof *in, XOR_OF_THREE = 0x96 };
    const __m512i factors = _mm512_broadcast_i32x4(ROW_FACTORS);
    __m512i sums[VECTORS];
    for (size_t i = 0; i < VECTORS; i++)
        sums[i] = _mm512_loadu_si512(in + i);
    sums[0] = _mm512_xor_si512(sums[0], _mm512_maskz_set1_epi32(1, (int)~crc));
    for (size_t row = 1; row < rows; row++)
#pragma GCC unroll 4
        for (size_t i = 0; i < VECTORS; i++)
            sums[i] = _mm512_ternarylogic_epi64(_mm512_clmulepi64_epi128(sums[i], factors, 0x00),
                                                _mm512_clmulepi64_epi128(sums[i], factors, 0x11),
                                                _mm512_loadu_si512(in + row * VECTORS + i), XOR_OF_THREE);
    return libdeflate_crc32(UINT32_MAX, sums, sizeof sums);
}

__attribute__((target("avx2,vpclmulqdq"))) static uint32_t fold_avx2(uint32_t crc, const __m256i *in,
                                                                     size_t rows)
{
    enum { VECTORS = ROW_BYTES / sizeof *in };
    const __m256i factors = _mm256_broadcastsi128_si256(ROW_FACTORS);
    __m256i sums[VECTORS];
    for (size_t i = 0; i < VECTORS; i++)
        sums[i] = _mm256_loadu_si256(in + i);
    sums[0] ^= _mm256_setr_epi32((int)~crc, 0, 0, 0, 0, 0, 0, 0);
    for (size_t row = 1; row < rows; row++)
#pragma GCC unroll 8
        for (size_t i = 0; i < VECTORS; i++)
            sums[i] = _mm256_clmulepi64_epi128(sums[i], factors, 0x00) ^
                      _mm256_clmulepi64_epi128(sums[i], factors, 0x11) ^
                      _mm256_loadu_si256(in + row * VECTORS + i);
    return libdeflate_crc32(UINT32_MAX, sums, sizeof sums);
}
#endif

uint32_t crc_update(uint32_t crc, const void *bytes, size_t size)
{
    size_t folded = 0;
#ifdef __x86_64__
    if (size >= ROW_BYTES && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("vpclmulqdq")) {
        folded = size - size % ROW_BYTES;
        crc = __builtin_cpu_supports("avx512f") ? fold_avx512(crc, bytes, size / ROW_BYTES)
                                                : fold_avx2(crc, bytes, size / ROW_BYTES);
    }
#endif
    return libdeflate_crc32(crc, (const char *)bytes + folded, size - folded);
}
