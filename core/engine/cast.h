/* Conversions between fp32, bf16 and fp16, with a set of kernels for each instruction set. */
#pragma once

#include "base/dtype.h"

#include <stdint.h>

/* Elements may lie at any address, since a read can start at any byte. */
typedef uint16_t loose_u16 __attribute__((aligned(1), may_alias));
typedef uint32_t loose_u32 __attribute__((aligned(1), may_alias));
typedef float loose_f32 __attribute__((aligned(1), may_alias));

/* Each kernel takes a count that is a multiple of `lanes`. */
struct cast_kernels {
    const char *name;
    bool (*is_supported)(void);
    size_t lanes;
    void (*f32_to_bf16)(loose_u16 *out, const loose_u32 *in, size_t count, uint16_t nan);
    bool (*f32_to_f16)(loose_u16 *out, const loose_u32 *in, size_t count); /* false on overflow */
    void (*bf16_to_f32)(loose_u32 *out, const loose_u16 *in, size_t count);
    void (*f16_to_f32)(loose_u32 *out, const loose_u16 *in, size_t count);
};

extern const struct cast_kernels cast_avx512, cast_avx2, cast_neon, cast_portable;

/* Those of this architecture, fastest first, then NULL. */
extern const struct cast_kernels *const cast_kernel_sets[];
const struct cast_kernels *cast_best_kernels(void);

/* The two types must differ. Returns false if a finite value became infinite in fp16. */
bool cast_elements(const struct cast_kernels *kernels, void *out, enum dtype to, const void *in,
                   enum dtype from, size_t count);
