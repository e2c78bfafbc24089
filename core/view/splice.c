#include "view/splice.h"

#include <stdlib.h>
#include <string.h>

enum { FIRST_CAPACITY = 512 };

void splice_free(struct splice *splice)
{
    free(splice->pending);
}

static bool make_room(struct splice *splice, size_t size)
{
    if (size <= splice->pending_capacity - splice->pending_size)
        return true;
    size_t capacity = max_u64(2 * (splice->pending_size + size), FIRST_CAPACITY);
    uint8_t *grown = realloc(splice->pending, capacity);
    if (!grown)
        return error_no_memory(splice->error);
    splice->pending = grown;
    splice->pending_capacity = capacity;
    return true;
}

void splice_bytes(struct splice *splice, const void *bytes, size_t size)
{
    splice->has_failed = splice->has_failed || !make_room(splice, size);
    if (splice->has_failed || !size)
        return;
    memcpy(splice->pending + splice->pending_size, bytes, size);
    splice->pending_size += size;
    splice->size += size;
}

void splice_text(struct splice *splice, const char *text)
{
    splice_bytes(splice, text, strlen(text));
}

void splice_integer(struct splice *splice, uint64_t value, size_t width)
{
    uint8_t bytes[sizeof value];
    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = (uint8_t)(value >> 8 * i);
    splice_bytes(splice, bytes, width);
}

static void add_part(struct splice *splice, const struct array *part)
{
    splice->has_failed = !part || !vector_push(splice->arena, &splice->parts, part, splice->error);
}

bool splice_finish(struct splice *splice)
{
    if (splice->has_failed || !splice->pending_size)
        return !splice->has_failed;
    const void *kept = arena_copy(splice->arena, splice->pending, splice->pending_size, splice->error);
    add_part(splice, kept ? array_memory(kept, splice->pending_size, splice->arena, splice->error) : NULL);
    splice->pending_size = 0;
    return !splice->has_failed;
}

void splice_array(struct splice *splice, const struct array *array)
{
    if (!splice_finish(splice))
        return;
    add_part(splice, array);
    if (array && (splice->size += array_bytes(array)) > INT64_MAX / 2)
        splice->has_failed = !error_set(splice->error, ERROR_UNSUPPORTED, "is larger than any file can be");
}

void splice_join(struct splice *splice, const struct splice *other)
{
    splice->has_failed |= other->has_failed;
    vector_each (part, &other->parts)
        splice_array(splice, *part);
    splice_bytes(splice, other->pending, other->pending_size);
}

bool splice_append_to(struct splice *splice, struct node *file)
{
    if (!file || !splice_finish(splice))
        return false;
    vector_each (part, &splice->parts)
        if (!node_append(file, *part, NULL, splice->arena, splice->error))
            return false;
    return true;
}

bool splice_save(struct splice *splice, struct node *folder, const char *name)
{
    return splice_append_to(splice, node_add(folder, name, NODE_FILE, splice->arena, splice->error));
}
