/* Memory with one lifetime, so that a failure half way has nothing to undo. Not thread-safe. */
#pragma once

#include "base/error.h"

/* Zero-initialise to start. */
struct arena {
    struct arena_block *blocks;
    char *next;
    size_t left, total;
};

void arena_destroy(struct arena *arena);

/* Returns zeroed memory, aligned to 8 bytes. */
void *arena_array(struct arena *arena, size_t count, size_t size, struct error *error);
void *arena_copy(struct arena *arena, const void *bytes, size_t size, struct error *error);
char *arena_string(struct arena *arena, const void *bytes, size_t size, struct error *error);
char *arena_format(struct arena *arena, struct error *error, const char *format, ...) PRINTF_LIKE(3);

#define arena_new(arena, type, error) ((type *)arena_array(arena, 1, sizeof(type), error))

/* A growing array whose items live in an arena. Zero-initialise to start. */
#define VECTOR(type)                                                                                         \
    struct {                                                                                                 \
        __typeof__(type) *items;                                                                             \
        size_t count, capacity;                                                                              \
    }

bool vector_grow(struct arena *arena, void *items_address, size_t *capacity, size_t size,
                 struct error *error);

#define vector_push(arena, vector, item, error)                                                              \
    (((vector)->count < (vector)->capacity ||                                                                \
      vector_grow(arena, &(vector)->items, &(vector)->capacity, sizeof *(vector)->items, error)) &&          \
     ((vector)->items[(vector)->count++] = (item), true))

/* Declares `item`, a pointer to each element in turn. The vector must not grow meanwhile. */
#define vector_each(item, vector)                                                                            \
    for (__typeof__((vector)->items + 0) item = (vector)->items;                                             \
         (item) && (item) < (vector)->items + (vector)->count; (item)++)

typedef VECTOR(const char *) text_list;
