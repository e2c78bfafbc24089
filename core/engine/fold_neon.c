#if defined(__aarch64__)

#include <arm_neon.h>
#include <math.h>

#define TARGET
#define lanes_repeat vdupq_n_f32
#define lanes_load vld1q_f32
#define lanes_fma(a, b, sum) vfmaq_f32(sum, a, b)

typedef float32x4_t lanes;
enum { VECTORS = 4 };

static inline void lanes_store_one_nan(float *out, lanes values)
{
    vst1q_f32(out, vbslq_f32(vceqq_f32(values, values), values, lanes_repeat(NAN)));
}

#include "engine/fold_loop.h"

const struct fold_kernel fold_neon = { "neon", NULL, update_tile };

#endif
