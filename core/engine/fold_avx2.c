#if defined(__x86_64__)

#include <immintrin.h>
#include <math.h>

#define TARGET __attribute__((target("avx2,fma")))
#define lanes_repeat _mm256_set1_ps
#define lanes_load _mm256_loadu_ps
#define lanes_fma _mm256_fmadd_ps

typedef __m256 lanes;
enum { VECTORS = 2 }; /* there are only 16 registers */

TARGET static inline void lanes_store_one_nan(float *out, lanes values)
{
    lanes is_nan = _mm256_cmp_ps(values, values, _CMP_UNORD_Q);
    _mm256_storeu_ps(out, _mm256_blendv_ps(values, lanes_repeat(NAN), is_nan));
}

#include "engine/fold_loop.h"

static bool is_supported(void)
{
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

const struct fold_kernel fold_avx2 = { "avx2", is_supported, update_tile };

#endif
