/* Element types, in the order that the safetensors library sorts them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum dtype {
    DTYPE_NONE,
    DTYPE_BOOL,
    DTYPE_F4_PAIR, /* two values to the byte: torch counts bytes, safetensors counts values */
    DTYPE_U8,
    DTYPE_I8,
    DTYPE_F8_E5M2,
    DTYPE_F8_E4M3,
    DTYPE_F8_E8M0,
    DTYPE_F8_E4M3FNUZ,
    DTYPE_F8_E5M2FNUZ,
    DTYPE_I16,
    DTYPE_U16,
    DTYPE_F16,
    DTYPE_BF16,
    DTYPE_I32,
    DTYPE_U32,
    DTYPE_F32,
    DTYPE_C64,
    DTYPE_F64,
    DTYPE_I64,
    DTYPE_U64,
    DTYPE_COUNT
};

enum dtype_spelling {
    SPELLING_USER,        /* bf16 */
    SPELLING_SAFETENSORS, /* BF16 */
    SPELLING_TORCH,       /* bfloat16 */
    SPELLING_STORAGE,     /* BFloat16Storage */
    SPELLING_COUNT
};

size_t dtype_size(enum dtype dtype);
const char *dtype_name(enum dtype dtype, enum dtype_spelling spelling);
/* Returns DTYPE_NONE for NULL or an unknown name. */
enum dtype dtype_parse(const char *name, enum dtype_spelling spelling);

/* Only these are ever converted; every other type is carried as it is. */
static inline bool dtype_is_castable(enum dtype dtype)
{
    return dtype == DTYPE_F32 || dtype == DTYPE_BF16 || dtype == DTYPE_F16;
}
