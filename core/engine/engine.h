/* Turns a byte range of a virtual file into work items for a back end. */
#pragma once

#include "engine/progress.h"
#include "engine/work_item.h"
#include "view/tree.h"

struct engine_settings {
    unsigned threads;
    enum engine_device device;
    unsigned cuda_index;
    uint64_t gpu_memory_bytes; /* or 0 for the default */
};

enum { ENGINE_HELD_GPUS = 16 };

struct engine {
    /* Where work for the host's memory runs, or NULL. ENGINE_AUTO leaves it so, since the sizes from which a
     * GPU would gain have not been measured. */
    struct gpu *gpu;
    struct engine_settings settings;
    struct gpu *_Atomic *held_gpus; /* those that were filled, whose buffers the next fill will want */
    struct prebuilder *prebuilder;
    progress_listener *on_progress; /* of an export, or NULL; set these two after engine_start */
    void *progress_context;
};

/* `engine` must not move afterwards. Call engine_stop whether or not this succeeds. */
bool engine_start(struct engine *engine, const struct engine_settings *settings, struct error *error);
void engine_stop(struct engine *engine);

/* Give it to gpu_close afterwards. */
struct gpu *engine_open_gpu(const struct engine *engine, unsigned index, struct error *error);
/* Such as "cpu" or "cuda:0 (NVIDIA H100)". */
const char *engine_device_name(const struct engine *engine);

/* Runs items whose memory is the host's: on the engine's GPU, and on the CPU if there is none or it fails. */
bool engine_run(const struct engine *engine, const struct work_item *items, size_t count,
                struct error *error);
/* How many items are worth gathering for one call. */
enum { ENGINE_BATCH_ITEMS = 128 };

/* What one extent has of a byte range of a file. */
struct file_part {
    struct work_item item; /* every element that it touches, with no `out` */
    size_t skipped;        /* the first element's bytes that come before it */
    uint64_t size;
};

/* The part that starts at `offset`, which must be before `end` and inside the file. */
struct file_part file_part_at(const struct node *file, uint64_t offset, uint64_t end);

/* One reader's progress through a file. Zero-initialise; threads may share it. */
struct read_ahead {
    _Atomic uint64_t expected, run_bytes, requested_until;
    _Atomic bool has_large_reads; /* so the kernel keeps several requests going by itself */
};

/* Takes a range that is about to be read, and turns it into the one to prefetch now, so as to keep up to
 * `window` bytes ahead and stop at `limit`. Returns false if there is none. */
bool read_ahead_advance(struct read_ahead *ahead, uint64_t *start, uint64_t *end, uint64_t window,
                        uint64_t limit);

/* Gives all `size` bytes, which must lie inside the file, or fails. `ahead` may be NULL. */
bool engine_read(const struct engine *engine, const struct node *file, uint64_t offset, size_t size,
                 void *out, struct read_ahead *ahead, struct error *error);

/* Runs jobs 0 to count - 1 on the engine's threads, mostly in order on each, until one fails. */
struct sweep_worker {
    void *buffer; /* of SWEEP_BUFFER_BYTES */
    struct read_ahead ahead;
};
enum { SWEEP_BUFFER_BYTES = 1 << 20 };
typedef bool sweep_job(void *context, uint64_t index, struct sweep_worker *worker, struct error *error);
bool engine_share(const struct engine *engine, uint64_t count, sweep_job *job, void *context,
                  struct error *error);

/* Rebuilds a whole file on the engine's threads, to learn whether every byte can be given. */
bool engine_sweep(const struct engine *engine, const struct node *file, struct error *error);
