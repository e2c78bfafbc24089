/* Each choice here is the one most likely to show a fault. A stream's work waits until something waits for
 * it, so a pinned buffer that is reused or read early gives wrong bytes. A launch's blocks run in alternating
 * order. Fresh memory holds junk. An address has its top bit set, so the host faults if it follows one. */
#include "emulator.h"

#include "check.h"
#include "gpu/kernel.h"

#include <pthread.h>

#define TAG (UINT64_C(1) << 63)

enum { DEVICES = 2, PINNED = DEVICES, JUNK = 0xCD, MOST_BLOCKS = 1024 };

struct emulator emulator = { .capacity_bytes = UINT64_C(80) << 30 };

static struct block {
    char *bytes;
    size_t size;
    int place; /* a device, or PINNED */
} blocks[MOST_BLOCKS];

static struct {
    char *bytes;
    size_t size;
} late_clearing;

struct work {
    struct work *next;
    void *to;
    const void *from;
    size_t size;
    struct gpu_launch launch; /* if it has blocks */
};

struct gpu_stream {
    int device;
    struct work *first, **end;
    uint64_t queued, done;
};

struct gpu_event {
    struct gpu_stream *stream;
    uint64_t queued;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards `emulator` and `blocks` */
static _Thread_local int current_device = -1;

static void count(uint64_t *counter, int64_t change)
{
    pthread_mutex_lock(&lock);
    *counter += (uint64_t)change;
    pthread_mutex_unlock(&lock);
}

static const char *injected_failure(void)
{
    pthread_mutex_lock(&lock);
    uint64_t call = ++emulator.calls, at = emulator.fails_at;
    bool fails = at && (emulator.recovers ? call == at : call >= at);
    pthread_mutex_unlock(&lock);
    return fails ? "an emulated failure" : NULL;
}

static const char *begin_call(void)
{
    CHECK(current_device >= 0);
    return injected_failure();
}

static bool lies_in(int place, const char *bytes, size_t size)
{
    bool is_found = false;
    pthread_mutex_lock(&lock);
    for (const struct block *block = blocks; !is_found && block < blocks + MOST_BLOCKS; block++)
        is_found = block->bytes && block->place == place && bytes >= block->bytes &&
                   bytes + size <= block->bytes + block->size;
    pthread_mutex_unlock(&lock);
    return is_found;
}

static void *follow(gpu_address address, size_t size)
{
    CHECK(address & TAG && lies_in(current_device, AT(char, address ^ TAG), size));
    return AT(void, address ^ TAG);
}

static void *new_block(int place, size_t size)
{
    pthread_mutex_lock(&lock);
    struct block *block = blocks;
    while (block->bytes)
        CHECK(++block < blocks + MOST_BLOCKS);
    uint64_t used_bytes = emulator.used_bytes + (place == PINNED ? 0 : size);
    if (used_bytes <= emulator.capacity_bytes) {
        *block = (struct block){ malloc(size), size, place };
        CHECK(block->bytes);
        emulator.live_objects++;
        emulator.used_bytes = used_bytes;
        emulator.peak_bytes = used_bytes > emulator.peak_bytes ? used_bytes : emulator.peak_bytes;
    }
    char *bytes = block->bytes;
    pthread_mutex_unlock(&lock);
    return bytes ? memset(bytes, JUNK, size) : NULL;
}

static void free_block(void *bytes)
{
    pthread_mutex_lock(&lock);
    struct block *block = blocks;
    while (block->bytes != bytes)
        CHECK(++block < blocks + MOST_BLOCKS);
    emulator.live_objects--;
    emulator.used_bytes -= block->place == PINNED ? 0 : block->size;
    block->bytes = NULL;
    pthread_mutex_unlock(&lock);
    free(bytes);
}

/* An address that the operation should not use leads to a fault. */
static void translate(gpu_address *address)
{
    *address = *address ? (uintptr_t)follow(*address, 1) : TAG;
}

static void run_launch(const struct gpu_launch *launch, bool is_backwards)
{
    size_t size = launch->op_count * sizeof(struct gpu_op);
    struct gpu_op *ops = malloc(size);
    CHECK(ops && launch->ops % _Alignof(struct gpu_op) == 0);
    memcpy(ops, follow(launch->ops, size), size);
    for (struct gpu_op *op = ops; op < ops + launch->op_count; op++) {
        translate(&op->out);
        for (size_t i = 0; i < COUNT_OF(op->in); i++)
            translate(&op->in[i]);
    }
    bool is_doubted = false;
    for (uint32_t i = 0; i < launch->blocks; i++)
        for (uint32_t thread = 0; thread < GPU_BLOCK_THREADS; thread++)
            is_doubted |=
                kernel_run_thread(ops, launch->op_count, is_backwards ? launch->blocks - 1 - i : i, thread);
    if (is_doubted)
        *(uint32_t *)follow(launch->doubt, sizeof(uint32_t)) = 1;
    count(&emulator.doubts, is_doubted);
    free(ops);
}

static void advance(struct gpu_stream *stream, uint64_t until, bool is_lost)
{
    CHECK(stream->device == current_device);
    for (; stream->done < until; stream->done++) {
        struct work *work = stream->first;
        CHECK(work);
        if (!is_lost && work->launch.blocks)
            run_launch(&work->launch, stream->done % 2);
        else if (!is_lost)
            memcpy(work->to, work->from, work->size);
        if (!(stream->first = work->next))
            stream->end = &stream->first;
        free(work);
    }
}

static const char *enqueue(struct gpu_stream *stream, struct work work)
{
    const char *failure = begin_call();
    if (failure)
        return failure;
    CHECK(stream->device == current_device);
    CHECK(*stream->end = malloc(sizeof work));
    **stream->end = work;
    stream->end = &(*stream->end)->next;
    stream->queued++;
    return NULL;
}

static const char *open_device(unsigned index, struct gpu_facts *facts)
{
    *facts = (struct gpu_facts){ "emulated", emulator.capacity_bytes - emulator.used_bytes };
    return index < DEVICES ? injected_failure() : "there is no GPU of that number";
}

/* Only a failure that it recovers from is made here, so that the memory of a failed GPU can be freed. */
static const char *enter(unsigned index, void **previous)
{
    const char *failure = injected_failure();
    if (failure && emulator.recovers)
        return failure;
    *previous = AT(void, current_device + 1);
    current_device = (int)index;
    return NULL;
}

static void leave(void *previous)
{
    current_device = (int)(uintptr_t)previous - 1;
}

static bool owns(unsigned index, gpu_address address)
{
    return address & TAG && lies_in((int)index, AT(char, address ^ TAG), 1);
}

static void run_late_clearing(void)
{
    if (late_clearing.bytes) {
        memset(late_clearing.bytes, 0, late_clearing.size);
        late_clearing.bytes = NULL;
    }
}

static const char *wait_for_device(void)
{
    run_late_clearing();
    return begin_call();
}

static const char *allocate(size_t size, gpu_address *memory)
{
    const char *failure = begin_call();
    void *bytes = failure ? NULL : new_block(current_device, size);
    if (bytes)
        *memory = (uintptr_t)bytes | TAG;
    return failure || bytes ? failure : "out of memory";
}

static const char *pin(size_t size, void **memory)
{
    const char *failure = begin_call();
    if (!failure)
        *memory = new_block(PINNED, size);
    return failure;
}

static const char *new_stream(struct gpu_stream **stream)
{
    const char *failure = begin_call();
    if (!failure) {
        CHECK(*stream = new_block(PINNED, sizeof **stream));
        **stream = (struct gpu_stream){ .device = current_device, .end = &(*stream)->first };
    }
    return failure;
}

static const char *new_event(struct gpu_event **event)
{
    const char *failure = begin_call();
    if (!failure) {
        CHECK(*event = new_block(PINNED, sizeof **event));
        **event = (struct gpu_event){ 0 };
    }
    return failure;
}

static void deallocate(gpu_address memory)
{
    if (memory)
        free_block(follow(memory, 1));
}

static void unpin(void *memory)
{
    if (memory)
        free_block(memory);
}

static void free_stream(struct gpu_stream *stream)
{
    CHECK(!stream || !stream->first);
    unpin(stream);
}

static void free_event(struct gpu_event *event)
{
    unpin(event);
}

static const char *upload(struct gpu_stream *stream, gpu_address to, const void *pinned, size_t size)
{
    CHECK(lies_in(PINNED, pinned, size));
    count(&emulator.uploaded_bytes, (int64_t)size);
    return enqueue(stream, (struct work){ .to = follow(to, size), .from = pinned, .size = size });
}

static const char *download(struct gpu_stream *stream, void *pinned, gpu_address from, size_t size)
{
    CHECK(lies_in(PINNED, pinned, size));
    if (late_clearing.bytes && size >= late_clearing.size)
        run_late_clearing();
    count(&emulator.downloaded_bytes, (int64_t)size);
    return enqueue(stream, (struct work){ .to = pinned, .from = follow(from, size), .size = size });
}

static const char *launch(struct gpu_stream *stream, const struct gpu_launch *given)
{
    CHECK(given->blocks && given->op_count);
    count(&emulator.launches, 1);
    return enqueue(stream, (struct work){ .launch = *given });
}

static const char *record(struct gpu_stream *stream, struct gpu_event *event)
{
    const char *failure = begin_call();
    if (!failure)
        *event = (struct gpu_event){ stream, stream->queued };
    return failure;
}

static const char *wait_for_event(struct gpu_event *event)
{
    const char *failure = begin_call();
    if (event->stream && !failure)
        advance(event->stream, event->queued, false);
    return failure;
}

static const char *wait_for_stream(struct gpu_stream *stream)
{
    const char *failure = begin_call();
    advance(stream, stream->queued, failure);
    return failure;
}

const struct gpu_runtime gpu_runtime = {
    open_device, enter,     leave,      owns,           wait_for_device, allocate,   pin,
    new_stream,  new_event, deallocate, unpin,          free_stream,     free_event, upload,
    download,    launch,    record,     wait_for_event, wait_for_stream,
};

void emulator_clear_later(gpu_address memory, size_t size)
{
    late_clearing.bytes = AT(char, memory ^ TAG);
    late_clearing.size = size;
}

int emulator_current_device(void)
{
    return current_device;
}

__attribute__((constructor)) static void read_variables(void)
{
    const char *fails_at = getenv("EMULATED_GPU_FAILS_AT");
    emulator.fails_at = fails_at ? strtoull(fails_at, NULL, 10) : 0;
}

__attribute__((destructor)) static void write_report(void)
{
    const char *path = getenv("EMULATED_GPU_REPORT");
    FILE *file = path ? fopen(path, "w") : NULL;
    if (file) {
        fprintf(file, "%" PRIu64 " %" PRIu64 " %" PRIu64 "\n", emulator.calls, emulator.launches,
                emulator.doubts);
        fclose(file);
    }
}
