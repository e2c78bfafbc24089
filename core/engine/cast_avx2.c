#if defined(__x86_64__)

#include "engine/cast.h"
#include "engine/element.h"

#include <immintrin.h>

/* Every processor with AVX2 has F16C. */
#define AVX2 __attribute__((target("avx2,f16c")))

enum { LANES = 8 };

static bool is_supported(void)
{
    return __builtin_cpu_supports("avx2");
}

AVX2 static void f32_to_bf16(loose_u16 *out, const loose_u32 *in, size_t count, uint16_t nan)
{
    for (size_t i = 0; i < count; i += LANES) {
        __m256i bits = _mm256_loadu_si256((const void *)(in + i));
        __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
        __m256i rounded =
            _mm256_srli_epi32(_mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7FFF)), odd), 16);
        __m256i magnitude = _mm256_and_si256(bits, _mm256_set1_epi32(F32_MAGNITUDE));
        __m256i is_nan = _mm256_cmpgt_epi32(magnitude, _mm256_set1_epi32(F32_INFINITY));
        rounded = _mm256_blendv_epi8(rounded, _mm256_set1_epi32(nan), is_nan);
        _mm_storeu_si128((void *)(out + i), _mm_packus_epi32(_mm256_castsi256_si128(rounded),
                                                             _mm256_extracti128_si256(rounded, 1)));
    }
}

AVX2 static bool f32_to_f16(loose_u16 *out, const loose_u32 *in, size_t count)
{
    __m256i overflows = _mm256_setzero_si256();
    for (size_t i = 0; i < count; i += LANES) {
        __m256i bits = _mm256_loadu_si256((const void *)(in + i));
        __m256i magnitude = _mm256_and_si256(bits, _mm256_set1_epi32(F32_MAGNITUDE));
        __m256i is_finite = _mm256_cmpgt_epi32(_mm256_set1_epi32(F32_INFINITY), magnitude);
        __m256i is_large = _mm256_cmpgt_epi32(magnitude, _mm256_set1_epi32(F32_OVERFLOWS_F16 - 1));
        overflows = _mm256_or_si256(overflows, _mm256_and_si256(is_finite, is_large));
        _mm_storeu_si128((void *)(out + i),
                         _mm256_cvtps_ph(_mm256_castsi256_ps(bits), _MM_FROUND_TO_NEAREST_INT));
    }
    return _mm256_testz_si256(overflows, overflows);
}

AVX2 static void bf16_to_f32(loose_u32 *out, const loose_u16 *in, size_t count)
{
    for (size_t i = 0; i < count; i += LANES)
        _mm256_storeu_si256(
            (void *)(out + i),
            _mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)(in + i))), 16));
}

AVX2 static void f16_to_f32(loose_u32 *out, const loose_u16 *in, size_t count)
{
    for (size_t i = 0; i < count; i += LANES)
        _mm256_storeu_ps((void *)(out + i), _mm256_cvtph_ps(_mm_loadu_si128((const void *)(in + i))));
}

const struct cast_kernels cast_avx2 = { "avx2",     is_supported, LANES,     f32_to_bf16,
                                        f32_to_f16, bf16_to_f32,  f16_to_f32 };

#endif
