#include "engine/memo.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

/* Blocks in use may pass the budget. The least charge keeps the list short enough to search. */
enum { BUDGET_BYTES = 48 << 20, LEAST_CHARGE_BYTES = 64 << 10, ALIGNMENT = 64 };

struct block {
    struct block *older;
    struct memo_key key;
    size_t charge_bytes;
    unsigned users;
    bool is_made;
    _Alignas(ALIGNMENT) float values[];
};

static struct {
    pthread_mutex_t lock; /* covers all but the values of a block */
    pthread_cond_t settled;
    struct block *newest;
} store = { PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, NULL };

/* The link that leads to the key's block, or the one at the end. */
static struct block **find(const struct memo_key *key)
{
    struct block **link = &store.newest;
    while (*link && memcmp(&(*link)->key, key, sizeof *key) != 0)
        link = &(*link)->older;
    return link;
}

static void make_room(size_t kept_bytes)
{
    for (struct block **link = &store.newest, *block; (block = *link);) {
        if (block->users || kept_bytes + block->charge_bytes <= BUDGET_BYTES) {
            kept_bytes += block->charge_bytes;
            link = &block->older;
        } else {
            *link = block->older;
            free(block);
        }
    }
}

static struct block *new_block(const struct memo_key *key, size_t count)
{
    size_t bytes = (sizeof(struct block) + count * sizeof(float) + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    size_t charge_bytes = bytes > LEAST_CHARGE_BYTES ? bytes : LEAST_CHARGE_BYTES;
    make_room(charge_bytes);
    struct block *block = aligned_alloc(ALIGNMENT, bytes);
    if (block)
        *block = (struct block){ .key = *key, .charge_bytes = charge_bytes };
    return block;
}

/* A block that is not made yet is the caller's to make. */
static struct block *claim(const struct memo_key *key, size_t count)
{
    pthread_mutex_lock(&store.lock);
    struct block **link, *block;
    while ((block = *(link = find(key))) && !block->is_made)
        pthread_cond_wait(&store.settled, &store.lock);
    if (block)
        *link = block->older;
    else
        block = new_block(key, count);
    if (block) {
        block->users++;
        block->older = store.newest;
        store.newest = block;
    }
    pthread_mutex_unlock(&store.lock);
    return block;
}

static const float *settle(struct block *block, bool is_made)
{
    pthread_mutex_lock(&store.lock);
    block->is_made = is_made;
    if (!is_made) {
        *find(&block->key) = block->older;
        free(block);
    }
    pthread_cond_broadcast(&store.settled);
    pthread_mutex_unlock(&store.lock);
    return is_made ? block->values : NULL;
}

const float *memo_acquire(struct memo_key key, size_t count, memo_maker *make, const void *context,
                          struct error *error)
{
    struct block *block = claim(&key, count);
    if (!block)
        return error_null(error, ERROR_SYSTEM, "out of memory");
    return block->is_made ? block->values : settle(block, make(context, key.index, block->values, error));
}

void memo_release(const float *const *values)
{
    if (!*values)
        return;
    struct block *block = (struct block *)((const char *)*values - offsetof(struct block, values));
    pthread_mutex_lock(&store.lock);
    block->users--;
    pthread_mutex_unlock(&store.lock);
}
