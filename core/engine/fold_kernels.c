/* The portable kernel, and the choice among all. */
#include <math.h>

#define TARGET
#define lanes_repeat(value) (value)
#define lanes_load(in) (*(in))
#define lanes_fma fmaf

typedef float lanes;
enum { VECTORS = 4 };

static inline void lanes_store_one_nan(float *out, lanes value)
{
    *out = isnan(value) ? NAN : value;
}

#include "engine/fold_loop.h"

const struct fold_kernel fold_portable = { "portable", NULL, update_tile };

const struct fold_kernel *const fold_kernels[] = {
#if defined(__x86_64__)
    &fold_avx512,
    &fold_avx2,
#elif defined(__aarch64__)
    &fold_neon,
#endif
    &fold_portable,
    NULL,
};

const struct fold_kernel *fold_best_kernel(void)
{
    for (const struct fold_kernel *const *kernel = fold_kernels; *kernel; kernel++)
        if (!(*kernel)->is_supported || (*kernel)->is_supported())
            return *kernel;
    return &fold_portable;
}
