#include "engine/prebuild.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

enum { SLOTS = 32, CHUNKS_AHEAD = 6, MAX_BUILDERS = 4 };

enum slot_state { SLOT_FREE, SLOT_WANTED, SLOT_BUILDING, SLOT_BUILT };

struct slot {
    enum slot_state state;
    const struct node *file;
    uint64_t chunk, requested_at;
    unsigned readers;
    bool is_spent; /* its last byte has been taken */
    char *bytes;
};

struct prebuilder {
    prebuild_function *build;
    const void *context;
    unsigned most_builders;

    pthread_mutex_t lock; /* guards all that follows, except a slot's bytes */
    pthread_cond_t has_work, has_built;
    struct slot slots[SLOTS];
    uint64_t clock;
    pthread_t builders[MAX_BUILDERS];
    unsigned builder_count;
    bool is_stopping;
};

struct prebuilder *prebuilder_new(prebuild_function *build, const void *context, unsigned threads,
                                  struct error *error)
{
    struct prebuilder *prebuilder = malloc(sizeof *prebuilder);
    if (!prebuilder)
        return error_null_no_memory(error);
    *prebuilder = (struct prebuilder){ .build = build,
                                       .context = context,
                                       .most_builders = (unsigned)min_u64(threads - 1, MAX_BUILDERS),
                                       .lock = PTHREAD_MUTEX_INITIALIZER,
                                       .has_work = PTHREAD_COND_INITIALIZER,
                                       .has_built = PTHREAD_COND_INITIALIZER };
    return prebuilder;
}

void prebuilder_free(struct prebuilder *prebuilder)
{
    if (!prebuilder)
        return;
    pthread_mutex_lock(&prebuilder->lock);
    prebuilder->is_stopping = true;
    pthread_cond_broadcast(&prebuilder->has_work);
    pthread_mutex_unlock(&prebuilder->lock);
    for (unsigned i = 0; i < prebuilder->builder_count; i++)
        pthread_join(prebuilder->builders[i], NULL);
    for (size_t i = 0; i < SLOTS; i++)
        free(prebuilder->slots[i].bytes);
    free(prebuilder);
}

static uint64_t chunk_size(const struct slot *slot)
{
    return min_u64(PREBUILD_CHUNK_BYTES, slot->file->size - slot->chunk * PREBUILD_CHUNK_BYTES);
}

/* Called with the lock, which it lets go of meanwhile. After a failure the reader meets the error itself. */
static void build_slot(struct prebuilder *prebuilder, struct slot *slot)
{
    struct error ignored;
    slot->state = SLOT_BUILDING;
    pthread_mutex_unlock(&prebuilder->lock);
    bool is_built = (slot->bytes || (slot->bytes = malloc(PREBUILD_CHUNK_BYTES))) &&
                    prebuilder->build(prebuilder->context, slot->file, slot->chunk * PREBUILD_CHUNK_BYTES,
                                      chunk_size(slot), slot->bytes, &ignored);
    pthread_mutex_lock(&prebuilder->lock);
    slot->state = is_built ? SLOT_BUILT : SLOT_FREE;
    pthread_cond_broadcast(&prebuilder->has_built);
}

static struct slot *oldest_wanted(struct prebuilder *prebuilder)
{
    struct slot *oldest = NULL;
    for (struct slot *slot = prebuilder->slots; slot < prebuilder->slots + SLOTS; slot++)
        if (slot->state == SLOT_WANTED && (!oldest || slot->requested_at < oldest->requested_at))
            oldest = slot;
    return oldest;
}

static void *run_builder(void *argument)
{
    struct prebuilder *prebuilder = argument;
    sigset_t all; /* a signal must reach a thread that acts on it */
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    pthread_mutex_lock(&prebuilder->lock);
    while (!prebuilder->is_stopping) {
        struct slot *slot = oldest_wanted(prebuilder);
        if (slot)
            build_slot(prebuilder, slot);
        else
            pthread_cond_wait(&prebuilder->has_work, &prebuilder->lock);
    }
    pthread_mutex_unlock(&prebuilder->lock);
    return NULL;
}

static struct slot *find_slot(struct prebuilder *prebuilder, const struct node *file, uint64_t chunk)
{
    for (struct slot *slot = prebuilder->slots; slot < prebuilder->slots + SLOTS; slot++)
        if (slot->state != SLOT_FREE && slot->file == file && slot->chunk == chunk)
            return slot;
    return NULL;
}

/* A spent slot comes first, since its bytes are still in the cache. One that is built but unread is taken
 * only once its reader has clearly gone elsewhere, so that many readers do not undo each other's work. */
static struct slot *claim_slot(struct prebuilder *prebuilder)
{
    struct slot *spare = NULL;
    for (struct slot *slot = prebuilder->slots; slot < prebuilder->slots + SLOTS; slot++) {
        bool is_idle = slot->state == SLOT_BUILT && !slot->readers;
        if (is_idle && slot->is_spent)
            return slot;
        if (!spare &&
            (slot->state == SLOT_FREE || (is_idle && prebuilder->clock - slot->requested_at > 64 * SLOTS)))
            spare = slot;
    }
    return spare;
}

void prebuilder_request(struct prebuilder *prebuilder, const struct node *file, uint64_t offset)
{
    uint64_t first = divide_up(offset, PREBUILD_CHUNK_BYTES),
             end = min_u64(first + CHUNKS_AHEAD, divide_up(file->size, PREBUILD_CHUNK_BYTES));
    pthread_mutex_lock(&prebuilder->lock);
    for (uint64_t chunk = first; prebuilder->most_builders && chunk < end; chunk++) {
        struct slot *slot = find_slot(prebuilder, file, chunk) ? NULL : claim_slot(prebuilder);
        prebuilder->clock++;
        if (!slot)
            continue;
        *slot = (struct slot){ .state = SLOT_WANTED,
                               .file = file,
                               .chunk = chunk,
                               .requested_at = prebuilder->clock,
                               .bytes = slot->bytes };
        if (prebuilder->builder_count < prebuilder->most_builders)
            prebuilder->builder_count += pthread_create(&prebuilder->builders[prebuilder->builder_count],
                                                        NULL, run_builder, prebuilder) == 0;
        pthread_cond_signal(&prebuilder->has_work);
    }
    pthread_mutex_unlock(&prebuilder->lock);
}

bool prebuilder_take(struct prebuilder *prebuilder, const struct node *file, uint64_t offset, size_t size,
                     void *out)
{
    struct slot *slot;
    pthread_mutex_lock(&prebuilder->lock);
    while ((slot = find_slot(prebuilder, file, offset / PREBUILD_CHUNK_BYTES)) && slot->state != SLOT_BUILT) {
        if (slot->state == SLOT_WANTED)
            build_slot(prebuilder, slot);
        else
            pthread_cond_wait(&prebuilder->has_built, &prebuilder->lock);
    }
    if (slot) {
        slot->readers++;
        pthread_mutex_unlock(&prebuilder->lock);
        memcpy(out, slot->bytes + offset % PREBUILD_CHUNK_BYTES, size);
        pthread_mutex_lock(&prebuilder->lock);
        slot->readers--;
        slot->is_spent |= offset % PREBUILD_CHUNK_BYTES + size == chunk_size(slot);
    }
    pthread_mutex_unlock(&prebuilder->lock);
    return slot != NULL;
}
