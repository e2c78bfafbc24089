#include "engine/memo.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

/* Half of what the whole process may take. Blocks in use may pass it. The least charge keeps the list short
 * enough to search. */
enum { BUDGET_BYTES = 64 << 20, LEAST_CHARGE_BYTES = 64 << 10, ALIGNMENT = 64 };

struct block {
    struct block *older;
    struct memo_key key;
    size_t count, charge_bytes;
    unsigned users;
    bool is_made, is_retired;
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

static void drop(struct block **link)
{
    struct block *block = *link;
    *link = block ? block->older : NULL;
    free(block);
}

/* Gives back one of the evicted blocks, if it has `count` floats. Freed, it would stay in the heap of the
 * thread that made it. */
static struct block *make_room(size_t kept_bytes, size_t count)
{
    struct block *spare = NULL;
    for (struct block **link = &store.newest, *block; (block = *link);) {
        if (block->users || kept_bytes + block->charge_bytes <= BUDGET_BYTES) {
            kept_bytes += block->charge_bytes;
            link = &block->older;
        } else if (!spare && block->count == count) {
            *link = block->older;
            spare = block;
        } else {
            drop(link);
        }
    }
    return spare;
}

/* Fresh memory costs a page fault for every page, which a retired block has already paid. */
static struct block *take_retired(size_t count)
{
    for (struct block **link = &store.newest, *block; (block = *link); link = &block->older)
        if (block->is_retired && !block->users && block->count == count) {
            *link = block->older;
            return block;
        }
    return NULL;
}

static struct block *new_block(const struct memo_key *key, size_t count)
{
    size_t bytes = (sizeof(struct block) + count * sizeof(float) + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    size_t charge_bytes = bytes > LEAST_CHARGE_BYTES ? bytes : LEAST_CHARGE_BYTES;
    struct block *block = take_retired(count);
    if (!block && !(block = make_room(charge_bytes, count)))
        block = aligned_alloc(ALIGNMENT, bytes);
    if (block)
        *block = (struct block){ .key = *key, .count = count, .charge_bytes = charge_bytes };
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
        block->is_retired = false;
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
    if (!is_made)
        drop(find(&block->key));
    pthread_cond_broadcast(&store.settled);
    pthread_mutex_unlock(&store.lock);
    return is_made ? block->values : NULL;
}

const float *memo_acquire(struct memo_key key, size_t count, memo_maker *make, const void *context,
                          struct error *error)
{
    struct block *block = claim(&key, count);
    if (!block)
        return error_null_no_memory(error);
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

void memo_retire(uint64_t owner, uint64_t kind)
{
    pthread_mutex_lock(&store.lock);
    for (struct block *block = store.newest; block; block = block->older)
        block->is_retired |= block->key.owner == owner && block->key.kind == kind;
    pthread_mutex_unlock(&store.lock);
}
