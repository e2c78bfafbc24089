/* The only code that walks untrusted bytes. */
#pragma once

#include "base/error.h"

struct cursor {
    const uint8_t *next;
    size_t left;
};

/* Returns the next `size` bytes, or NULL. */
static inline const uint8_t *cursor_take(struct cursor *cursor, uint64_t size, struct error *error)
{
    if (size > cursor->left)
        return error_null(error, ERROR_INCOMPLETE, "ends %" PRIu64 " bytes early", size - cursor->left);
    const uint8_t *taken = cursor->next;
    cursor->next += size;
    cursor->left -= size;
    return taken;
}

/* Decodes up to 8 bytes that were taken from a cursor. */
static inline uint64_t little_endian(const uint8_t *bytes, size_t width)
{
    uint64_t value = 0;
    for (size_t i = 0; i < width; i++)
        value |= (uint64_t)bytes[i] << 8 * i;
    return value;
}

static inline bool cursor_integer(struct cursor *cursor, size_t width, uint64_t *value, struct error *error)
{
    const uint8_t *bytes = cursor_take(cursor, width, error);
    *value = bytes ? little_endian(bytes, width) : 0;
    return bytes != NULL;
}
