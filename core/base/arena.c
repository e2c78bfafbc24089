#include "base/arena.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if defined(__SANITIZE_ADDRESS__)
#define HAS_ADDRESS_SANITIZER
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define HAS_ADDRESS_SANITIZER
#endif
#endif

enum { ALIGNMENT = 8, SMALLEST_BLOCK = 16 << 10, LARGEST_BLOCK = 1 << 20 };

struct arena_block {
    struct arena_block *previous;
    char bytes[];
};

void arena_destroy(struct arena *arena)
{
    while (arena->blocks) {
        struct arena_block *block = arena->blocks;
        arena->blocks = block->previous;
        free(block);
    }
    *arena = (struct arena){ 0 };
}

static char *add_block(struct arena *arena, size_t size, bool is_zeroed, struct error *error)
{
    struct arena_block *block = is_zeroed ? calloc(1, sizeof *block + size) : malloc(sizeof *block + size);
    if (!block)
        return error_null_no_memory(error);
    block->previous = arena->blocks;
    arena->blocks = block;
    arena->total += size;
    return block->bytes;
}

void *arena_array(struct arena *arena, size_t count, size_t size, struct error *error)
{
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > SIZE_MAX / 2)
        return error_null_no_memory(error);
#ifdef HAS_ADDRESS_SANITIZER
    /* The sanitizer sees an overrun only at the end of a block. */
    if (bytes)
        return add_block(arena, bytes, true, error);
#endif
    bytes = bytes ? (bytes + ALIGNMENT - 1) & ~(size_t)(ALIGNMENT - 1) : ALIGNMENT;

    if (bytes > arena->left) {
        size_t block_size = arena->total < LARGEST_BLOCK ? arena->total + SMALLEST_BLOCK : LARGEST_BLOCK;
        if (bytes > block_size / 4)
            return add_block(arena, bytes, true, error);
        /* A scratch arena uses little of its block, so only what is taken is zeroed. */
        char *block = add_block(arena, block_size, false, error);
        if (!block)
            return NULL;
        arena->next = block;
        arena->left = block_size;
    }
    char *taken = arena->next;
    arena->next += bytes;
    arena->left -= bytes;
    return memset(taken, 0, bytes);
}

void *arena_copy(struct arena *arena, const void *bytes, size_t size, struct error *error)
{
    void *copy = arena_array(arena, 1, size, error);
    return copy && size ? memcpy(copy, bytes, size) : copy;
}

char *arena_string(struct arena *arena, const void *bytes, size_t size, struct error *error)
{
    char *copy = arena_array(arena, 1, size + 1, error);
    return copy ? memcpy(copy, bytes, size) : NULL;
}

char *arena_format(struct arena *arena, struct error *error, const char *format, ...)
{
    /* Not vasprintf: glibc's writes past its buffer if memory runs out at the wrong moment. */
    char short_text[256];
    va_list arguments;
    va_start(arguments, format);
    int size = vsnprintf(short_text, sizeof short_text, format, arguments);
    va_end(arguments);
    if (size < 0)
        return error_null_no_memory(error);
    if ((size_t)size < sizeof short_text)
        return arena_string(arena, short_text, (size_t)size, error);
    char *text = arena_array(arena, 1, (size_t)size + 1, error);
    va_start(arguments, format);
    if (text)
        vsnprintf(text, (size_t)size + 1, format, arguments);
    va_end(arguments);
    return text;
}

bool vector_grow(struct arena *arena, void *items_address, size_t *capacity, size_t size, struct error *error)
{
    size_t larger = *capacity ? *capacity * 2 : 4;
    void *old, *grown = arena_array(arena, larger, size, error);
    if (!grown)
        return false;
    memcpy(&old, items_address, sizeof old);
    if (old)
        memcpy(grown, old, *capacity * size);
    memcpy(items_address, &grown, sizeof grown);
    *capacity = larger;
    return true;
}
