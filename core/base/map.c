#include "base/map.h"

#include <string.h>
#include <xxhash.h>

struct map_slot {
    const char *key;
    const void *value;
};

static struct map_slot *find_slot(const struct map *map, const char *key, size_t size)
{
    /* The table's address is a seed that a hostile file cannot predict. */
    size_t index = XXH3_64bits_withSeed(key, size, (uintptr_t)map->slots);
    for (;; index++) {
        struct map_slot *slot = &map->slots[index & (map->capacity - 1)];
        if (!slot->key || (strncmp(slot->key, key, size) == 0 && !slot->key[size]))
            return slot;
    }
}

void *map_get_prefix(const struct map *map, const char *key, size_t size)
{
    return map->count ? (void *)find_slot(map, key, size)->value : NULL;
}

void *map_get(const struct map *map, const char *key)
{
    return map_get_prefix(map, key, strlen(key));
}

static bool grow(struct map *map, struct arena *arena, struct error *error)
{
    struct map grown = { .count = map->count, .capacity = map->capacity ? map->capacity * 2 : 16 };
    if (!(grown.slots = arena_array(arena, grown.capacity, sizeof *grown.slots, error)))
        return false;
    for (size_t i = 0; i < map->capacity; i++)
        if (map->slots[i].key)
            *find_slot(&grown, map->slots[i].key, strlen(map->slots[i].key)) = map->slots[i];
    *map = grown;
    return true;
}

bool map_put(struct map *map, struct arena *arena, const char *key, const void *value, struct error *error)
{
    if (map->count * 2 >= map->capacity && !grow(map, arena, error))
        return false;
    struct map_slot *slot = find_slot(map, key, strlen(key));
    map->count += !slot->key;
    *slot = (struct map_slot){ key, value };
    return true;
}

void *map_ensure(struct map *map, struct arena *arena, const char *key, size_t size, struct error *error)
{
    void *value = key ? map_get(map, key) : NULL;
    if (value || !key)
        return value;
    return (value = arena_array(arena, 1, size, error)) && map_put(map, arena, key, value, error) ? value
                                                                                                  : NULL;
}
