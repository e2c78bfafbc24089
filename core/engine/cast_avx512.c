/* bf16 is rounded with integers: the instruction made for it flushes subnormals to zero. */
#if defined(__x86_64__)

#include "engine/cast.h"
#include "engine/element.h"

#include <immintrin.h>

#define AVX512 __attribute__((target("avx512f")))

enum { LANES = 16 };

static bool is_supported(void)
{
    return __builtin_cpu_supports("avx512f");
}

AVX512 static void f32_to_bf16(loose_u16 *out, const loose_u32 *in, size_t count, uint16_t nan)
{
    for (size_t i = 0; i < count; i += LANES) {
        __m512i bits = _mm512_loadu_si512(in + i);
        __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
        __m512i rounded =
            _mm512_srli_epi32(_mm512_add_epi32(_mm512_add_epi32(bits, _mm512_set1_epi32(0x7FFF)), odd), 16);
        __m512i magnitude = _mm512_and_si512(bits, _mm512_set1_epi32(F32_MAGNITUDE));
        __mmask16 is_nan = _mm512_cmpgt_epi32_mask(magnitude, _mm512_set1_epi32(F32_INFINITY));
        rounded = _mm512_mask_mov_epi32(rounded, is_nan, _mm512_set1_epi32(nan));
        _mm256_storeu_si256((void *)(out + i), _mm512_cvtepi32_epi16(rounded));
    }
}

AVX512 static bool f32_to_f16(loose_u16 *out, const loose_u32 *in, size_t count)
{
    __mmask16 overflows = 0;
    for (size_t i = 0; i < count; i += LANES) {
        __m512i bits = _mm512_loadu_si512(in + i);
        __m512i magnitude = _mm512_and_si512(bits, _mm512_set1_epi32(F32_MAGNITUDE));
        __mmask16 is_finite = _mm512_cmplt_epi32_mask(magnitude, _mm512_set1_epi32(F32_INFINITY));
        overflows |= _mm512_mask_cmpge_epi32_mask(is_finite, magnitude, _mm512_set1_epi32(F32_OVERFLOWS_F16));
        _mm256_storeu_si256((void *)(out + i),
                            _mm512_cvtps_ph(_mm512_castsi512_ps(bits), _MM_FROUND_TO_NEAREST_INT));
    }
    return !overflows;
}

AVX512 static void bf16_to_f32(loose_u32 *out, const loose_u16 *in, size_t count)
{
    for (size_t i = 0; i < count; i += LANES)
        _mm512_storeu_si512(
            out + i,
            _mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)(in + i))), 16));
}

AVX512 static void f16_to_f32(loose_u32 *out, const loose_u16 *in, size_t count)
{
    for (size_t i = 0; i < count; i += LANES)
        _mm512_storeu_ps(out + i, _mm512_cvtph_ps(_mm256_loadu_si256((const void *)(in + i))));
}

const struct cast_kernels cast_avx512 = { "avx512",   is_supported, LANES,     f32_to_bf16,
                                          f32_to_f16, bf16_to_f32,  f16_to_f32 };

#endif
