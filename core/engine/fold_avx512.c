#if defined(__x86_64__)

#include <immintrin.h>
#include <math.h>

#define TARGET __attribute__((target("avx512f")))
#define lanes_repeat _mm512_set1_ps
#define lanes_load _mm512_loadu_ps
#define lanes_fma _mm512_fmadd_ps

typedef __m512 lanes;
enum { VECTORS = 4 };

TARGET static inline void lanes_store_one_nan(float *out, lanes values)
{
    __mmask16 is_nan = _mm512_cmp_ps_mask(values, values, _CMP_UNORD_Q);
    _mm512_storeu_ps(out, _mm512_mask_mov_ps(values, is_nan, lanes_repeat(NAN)));
}

#include "engine/fold_loop.h"

static bool is_supported(void)
{
    return __builtin_cpu_supports("avx512f");
}

const struct fold_kernel fold_avx512 = { "avx512", is_supported, update_tile };

#endif
