#if defined(__aarch64__)

#include "engine/cast.h"
#include "engine/element.h"

#include <arm_neon.h>
#include <sys/auxv.h>

enum { LANES = 4 };

static bool is_supported(void)
{
    return getauxval(AT_HWCAP) & HWCAP_ASIMD;
}

/* Memory is touched as bytes, which need no alignment. */
static uint32x4_t load_wide(const loose_u32 *in)
{
    return vreinterpretq_u32_u8(vld1q_u8((const uint8_t *)in));
}

static uint16x4_t load_narrow(const loose_u16 *in)
{
    return vreinterpret_u16_u8(vld1_u8((const uint8_t *)in));
}

static void f32_to_bf16(loose_u16 *out, const loose_u32 *in, size_t count, uint16_t nan)
{
    for (size_t i = 0; i < count; i += LANES) {
        uint32x4_t bits = load_wide(in + i);
        uint32x4_t bias = vaddq_u32(vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1)), vdupq_n_u32(0x7FFF));
        uint32x4_t is_nan = vcgtq_u32(vandq_u32(bits, vdupq_n_u32(F32_MAGNITUDE)), vdupq_n_u32(F32_INFINITY));
        uint16x4_t rounded = vbsl_u16(vmovn_u32(is_nan), vdup_n_u16(nan), vaddhn_u32(bits, bias));
        vst1_u8((uint8_t *)(out + i), vreinterpret_u8_u16(rounded));
    }
}

static bool f32_to_f16(loose_u16 *out, const loose_u32 *in, size_t count)
{
    uint32x4_t overflows = vdupq_n_u32(0);
    for (size_t i = 0; i < count; i += LANES) {
        uint32x4_t bits = load_wide(in + i), magnitude = vandq_u32(bits, vdupq_n_u32(F32_MAGNITUDE));
        overflows = vorrq_u32(overflows, vandq_u32(vcltq_u32(magnitude, vdupq_n_u32(F32_INFINITY)),
                                                   vcgeq_u32(magnitude, vdupq_n_u32(F32_OVERFLOWS_F16))));
        vst1_u8((uint8_t *)(out + i), vreinterpret_u8_f16(vcvt_f16_f32(vreinterpretq_f32_u32(bits))));
    }
    return vmaxvq_u32(overflows) == 0;
}

static void bf16_to_f32(loose_u32 *out, const loose_u16 *in, size_t count)
{
    for (size_t i = 0; i < count; i += LANES)
        vst1q_u8((uint8_t *)(out + i), vreinterpretq_u8_u32(vshll_n_u16(load_narrow(in + i), 16)));
}

static void f16_to_f32(loose_u32 *out, const loose_u16 *in, size_t count)
{
    for (size_t i = 0; i < count; i += LANES)
        vst1q_u8((uint8_t *)(out + i),
                 vreinterpretq_u8_f32(vcvt_f32_f16(vreinterpret_f16_u16(load_narrow(in + i)))));
}

const struct cast_kernels cast_neon = { "neon",     is_supported, LANES,     f32_to_bf16,
                                        f32_to_f16, bf16_to_f32,  f16_to_f32 };

#endif
