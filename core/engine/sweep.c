/* Shares a whole file, or any row of jobs, among threads. Each works forward through a long range of its own,
 * which suits read-ahead and compressed sources, and one that runs out takes half of the longest that is
 * left. */
#include "engine/engine.h"

#include "base/parallel.h"

#include <stdlib.h>

struct share {
    uint64_t next, end; /* in chunks */
};

struct sweep {
    sweep_job *job;
    void *context;
    size_t count;
    pthread_mutex_t lock;
    struct share *shares; /* under lock */
    bool has_failed;      /* under lock */
};

static void steal(struct sweep *sweep, struct share *own)
{
    struct share *longest = own;
    for (struct share *share = sweep->shares; share < sweep->shares + sweep->count; share++)
        if (share->end - share->next > longest->end - longest->next)
            longest = share;
    uint64_t middle = longest->next + (longest->end - longest->next) / 2, end = longest->end;
    longest->end = middle;
    *own = (struct share){ middle, end };
}

static bool take_chunk(struct sweep *sweep, struct share *own, bool has_failed, uint64_t *chunk)
{
    pthread_mutex_lock(&sweep->lock);
    sweep->has_failed |= has_failed;
    if (own->next == own->end)
        steal(sweep, own);
    bool has_work = !sweep->has_failed && own->next < own->end;
    if (has_work)
        *chunk = own->next++;
    pthread_mutex_unlock(&sweep->lock);
    return has_work;
}

static bool work_through(void *context, size_t index, struct error *error)
{
    struct sweep *sweep = context;
    struct sweep_worker worker = { .buffer = aligned_alloc(4096, SWEEP_BUFFER_BYTES) };
    bool is_good = worker.buffer || error_no_memory(error);
    for (uint64_t chunk; take_chunk(sweep, &sweep->shares[index], !is_good, &chunk);)
        is_good = sweep->job(sweep->context, chunk, &worker, error);
    free(worker.buffer);
    return is_good;
}

bool engine_share(const struct engine *engine, uint64_t count, sweep_job *job, void *context,
                  struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct sweep sweep = { job,  context, min_u64(engine->settings.threads, count), PTHREAD_MUTEX_INITIALIZER,
                           NULL, false };
    if (!(sweep.shares = arena_array(&scratch, sweep.count, sizeof *sweep.shares, error)))
        return false;
    for (size_t i = 0; i < sweep.count; i++)
        sweep.shares[i] = (struct share){ count * i / sweep.count, count * (i + 1) / sweep.count };
    return parallel_run(sweep.count, engine->settings.threads, work_through, &sweep, error);
}

struct file_sweep {
    const struct engine *engine;
    const struct node *file;
};

static bool rebuild_chunk(void *context, uint64_t chunk, struct sweep_worker *worker, struct error *error)
{
    const struct file_sweep *sweep = context;
    uint64_t offset = chunk * SWEEP_BUFFER_BYTES,
             size = min_u64(SWEEP_BUFFER_BYTES, sweep->file->size - offset);
    return engine_read(sweep->engine, sweep->file, offset, size, worker->buffer, &worker->ahead, error);
}

bool engine_sweep(const struct engine *engine, const struct node *file, struct error *error)
{
    struct file_sweep sweep = { engine, file };
    return engine_share(engine, divide_up(file->size, SWEEP_BUFFER_BYTES), rebuild_chunk, &sweep, error);
}
