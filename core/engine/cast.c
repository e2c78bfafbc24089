#include "engine/cast.h"

#include "engine/element.h"

enum { WIDE_BLOCK_ELEMENTS = 2048 };

static bool always(void)
{
    return true;
}

static void f32_to_bf16(loose_u16 *out, const loose_u32 *in, size_t count, uint16_t nan)
{
    for (size_t i = 0; i < count; i++)
        out[i] = element_f32_to_bf16(in[i], nan);
}

static bool f32_to_f16(loose_u16 *out, const loose_u32 *in, size_t count)
{
    bool overflows = false;
    for (size_t i = 0; i < count; i++) {
        overflows |= element_overflows_f16(in[i]);
        out[i] = element_f32_to_f16(in[i]);
    }
    return !overflows;
}

static void bf16_to_f32(loose_u32 *out, const loose_u16 *in, size_t count)
{
    for (size_t i = 0; i < count; i++)
        out[i] = element_bf16_to_f32(in[i]);
}

static void f16_to_f32(loose_u32 *out, const loose_u16 *in, size_t count)
{
    for (size_t i = 0; i < count; i++)
        out[i] = element_f16_to_f32(in[i]);
}

const struct cast_kernels cast_portable = { "portable", always,      1,         f32_to_bf16,
                                            f32_to_f16, bf16_to_f32, f16_to_f32 };

const struct cast_kernels *const cast_kernel_sets[] = {
#if defined(__x86_64__)
    &cast_avx512,
    &cast_avx2,
#elif defined(__aarch64__)
    &cast_neon,
#endif
    &cast_portable,
    NULL,
};

const struct cast_kernels *cast_best_kernels(void)
{
    for (const struct cast_kernels *const *set = cast_kernel_sets; *set; set++)
        if ((*set)->is_supported())
            return *set;
    return &cast_portable;
}

static bool narrow(const struct cast_kernels *kernels, void *out, enum dtype to, const void *in, size_t count,
                   uint16_t nan)
{
    if (to == DTYPE_F16)
        return kernels->f32_to_f16(out, in, count);
    kernels->f32_to_bf16(out, in, count, nan);
    return true;
}

static bool cast_lanes(const struct cast_kernels *kernels, void *out, enum dtype to, const void *in,
                       enum dtype from, size_t count)
{
    if (from == DTYPE_F32)
        return narrow(kernels, out, to, in, count, BF16_NAN_FROM_F32);
    void (*widen)(loose_u32 *, const loose_u16 *, size_t) =
        from == DTYPE_F16 ? kernels->f16_to_f32 : kernels->bf16_to_f32;
    if (to == DTYPE_F32) {
        widen(out, in, count);
        return true;
    }
    bool fits = true;
    for (size_t done = 0; done < count; done += WIDE_BLOCK_ELEMENTS) {
        uint32_t wide[WIDE_BLOCK_ELEMENTS];
        size_t step = count - done < WIDE_BLOCK_ELEMENTS ? count - done : WIDE_BLOCK_ELEMENTS;
        widen(wide, (const loose_u16 *)in + done, step);
        fits &= narrow(kernels, (loose_u16 *)out + done, to, wide, step, BF16_NAN_FROM_F16);
    }
    return fits;
}

bool cast_elements(const struct cast_kernels *kernels, void *out, enum dtype to, const void *in,
                   enum dtype from, size_t count)
{
    size_t bulk = count - count % kernels->lanes;
    bool fits = cast_lanes(kernels, out, to, in, from, bulk);
    return cast_lanes(&cast_portable, (char *)out + bulk * dtype_size(to), to,
                      (const char *)in + bulk * dtype_size(from), from, count - bulk) &&
           fits;
}
