/* A hash map from text to a pointer, in an arena. Keys are borrowed. Zero-initialise to start. */
#pragma once

#include "base/arena.h"

struct map {
    struct map_slot *slots;
    size_t count, capacity;
};

void *map_get(const struct map *map, const char *key);
/* Looks up the first `size` bytes of `key`. */
void *map_get_prefix(const struct map *map, const char *key, size_t size);
/* Adds or replaces. `value` must not be NULL. */
bool map_put(struct map *map, struct arena *arena, const char *key, const void *value, struct error *error);
/* Returns the key's value. A new key gets `size` zeroed bytes, which the arena holds. NULL gives NULL. */
void *map_ensure(struct map *map, struct arena *arena, const char *key, size_t size, struct error *error);
