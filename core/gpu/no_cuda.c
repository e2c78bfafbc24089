/* Takes the place of cuda.cu in a build without nvcc. */
#include "gpu/runtime.h"

static const char *refuse(unsigned index, struct gpu_facts *facts)
{
    (void)index;
    (void)facts;
    return "this ckptfs was built without CUDA";
}

const struct gpu_runtime gpu_runtime = { .open = refuse };
