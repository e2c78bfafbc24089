/* Turns a byte range of a virtual file into work items for a back end. */
#pragma once

#include "engine/backend.h"
#include "engine/progress.h"
#include "view/tree.h"

enum engine_device { ENGINE_AUTO, ENGINE_CPU, ENGINE_CUDA };

struct engine_settings {
    unsigned threads;
    enum engine_device device;
    unsigned cuda_index;
    uint64_t gpu_memory_bytes; /* or 0 for the default */
};

struct engine {
    const struct backend *backend;
    unsigned threads;
    struct prebuilder *prebuilder;
    progress_listener *on_progress; /* of an export, or NULL; set these two after engine_start */
    void *progress_context;
};

/* `engine` must not move afterwards. Call engine_stop whether or not this succeeds. */
bool engine_start(struct engine *engine, const struct engine_settings *settings, struct error *error);
void engine_stop(struct engine *engine);

/* One reader's progress through a file. Zero-initialise; threads may share it. */
struct read_ahead {
    _Atomic uint64_t expected, run_bytes, requested_until;
    _Atomic bool has_large_reads; /* so the kernel keeps several requests going by itself */
};

/* Gives all `size` bytes, which must lie inside the file, or fails. `ahead` may be NULL. */
bool engine_read(const struct engine *engine, const struct node *file, uint64_t offset, size_t size,
                 void *out, struct read_ahead *ahead, struct error *error);

/* Runs jobs 0 to count - 1 on the engine's threads, mostly in order on each, until one fails. */
struct sweep_worker {
    void *buffer; /* of SWEEP_BUFFER_BYTES */
    struct read_ahead ahead;
    long waits; /* how often its thread has slept, when that was last seen */
    unsigned jobs_since_wait;
};
enum { SWEEP_BUFFER_BYTES = 1 << 20 };
typedef bool sweep_job(void *context, uint64_t index, struct sweep_worker *worker, struct error *error);
bool engine_share(const struct engine *engine, uint64_t count, sweep_job *job, void *context,
                  struct error *error);

/* Rebuilds a whole file on the engine's threads, and hands it to `sink` in chunks, in no fixed order.
 * `sink` may be NULL, to learn only whether every byte can be given. */
typedef bool engine_sink(void *context, uint64_t offset, const void *bytes, size_t size, struct error *error);
bool engine_sweep(const struct engine *engine, const struct node *file, engine_sink *sink, void *context,
                  struct error *error);
