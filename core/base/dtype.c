#include "base/dtype.h"

#include "base/text.h"

static const struct {
    size_t size;
    const char *names[SPELLING_COUNT];
} dtypes[DTYPE_COUNT] = {
    [DTYPE_NONE] = { 1, { "none" } },
    [DTYPE_BOOL] = { 1, { "bool", "BOOL", "bool", "BoolStorage" } },
    [DTYPE_F4_PAIR] = { 1, { "fp4", "F4", "float4_e2m1fn_x2" } },
    [DTYPE_U8] = { 1, { "uint8", "U8", "uint8", "ByteStorage" } },
    [DTYPE_I8] = { 1, { "int8", "I8", "int8", "CharStorage" } },
    [DTYPE_F8_E5M2] = { 1, { "fp8_e5m2", "F8_E5M2", "float8_e5m2" } },
    [DTYPE_F8_E4M3] = { 1, { "fp8_e4m3", "F8_E4M3", "float8_e4m3fn" } },
    [DTYPE_F8_E8M0] = { 1, { "fp8_e8m0", "F8_E8M0", "float8_e8m0fnu" } },
    [DTYPE_F8_E4M3FNUZ] = { 1, { "fp8_e4m3fnuz", "F8_E4M3FNUZ", "float8_e4m3fnuz" } },
    [DTYPE_F8_E5M2FNUZ] = { 1, { "fp8_e5m2fnuz", "F8_E5M2FNUZ", "float8_e5m2fnuz" } },
    [DTYPE_I16] = { 2, { "int16", "I16", "int16", "ShortStorage" } },
    [DTYPE_U16] = { 2, { "uint16", "U16", "uint16" } },
    [DTYPE_F16] = { 2, { "fp16", "F16", "float16", "HalfStorage" } },
    [DTYPE_BF16] = { 2, { "bf16", "BF16", "bfloat16", "BFloat16Storage" } },
    [DTYPE_I32] = { 4, { "int32", "I32", "int32", "IntStorage" } },
    [DTYPE_U32] = { 4, { "uint32", "U32", "uint32" } },
    [DTYPE_F32] = { 4, { "fp32", "F32", "float32", "FloatStorage" } },
    [DTYPE_C64] = { 8, { "complex64", "C64", "complex64", "ComplexFloatStorage" } },
    [DTYPE_F64] = { 8, { "fp64", "F64", "float64", "DoubleStorage" } },
    [DTYPE_I64] = { 8, { "int64", "I64", "int64", "LongStorage" } },
    [DTYPE_U64] = { 8, { "uint64", "U64", "uint64" } },
};

size_t dtype_size(enum dtype dtype)
{
    return dtypes[dtype].size;
}

const char *dtype_name(enum dtype dtype, enum dtype_spelling spelling)
{
    return dtypes[dtype].names[spelling];
}

enum dtype dtype_parse(const char *name, enum dtype_spelling spelling)
{
    for (enum dtype dtype = DTYPE_COUNT - 1; dtype > DTYPE_NONE; dtype--)
        if (text_equals(name, dtypes[dtype].names[spelling]))
            return dtype;
    return DTYPE_NONE;
}
