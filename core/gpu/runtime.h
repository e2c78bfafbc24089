/* All that ckptfs asks of CUDA. A call that can fail returns why, or NULL. All but `open` and `enter` come
 * between a thread's `enter` and its `leave`. Work on a stream runs in order, at some time before a wait. */
#pragma once

#include "gpu/op.h"

struct gpu_facts {
    char name[256];
    uint64_t free_bytes;
};

struct gpu_launch {
    gpu_address ops;   /* a table of struct gpu_op */
    gpu_address doubt; /* a uint32_t, which becomes 1 if an operation raises it */
    uint32_t op_count, blocks;
};

struct gpu_stream;
struct gpu_event;

struct gpu_runtime {
    /* Fails unless the kernel can run there. */
    const char *(*open)(unsigned index, struct gpu_facts *facts);
    /* `leave` gives the thread back the device that it had, since the caller may use CUDA too. */
    const char *(*enter)(unsigned index, void **previous);
    void (*leave)(void *previous);
    bool (*owns)(unsigned index, gpu_address address);
    /* For the work of the whole process. */
    const char *(*wait_for_device)(void);

    /* Each of the four that undo these takes zero too. */
    const char *(*allocate)(size_t size, gpu_address *memory);
    const char *(*pin)(size_t size, void **memory);
    const char *(*new_stream)(struct gpu_stream **stream);
    const char *(*new_event)(struct gpu_event **event);
    void (*deallocate)(gpu_address memory);
    void (*unpin)(void *memory);
    void (*free_stream)(struct gpu_stream *stream);
    void (*free_event)(struct gpu_event *event);

    const char *(*upload)(struct gpu_stream *stream, gpu_address to, const void *pinned, size_t size);
    const char *(*download)(struct gpu_stream *stream, void *pinned, gpu_address from, size_t size);
    const char *(*launch)(struct gpu_stream *stream, const struct gpu_launch *launch);
    const char *(*record)(struct gpu_stream *stream, struct gpu_event *event);
    /* Returns at once if the event was never recorded. */
    const char *(*wait_for_event)(struct gpu_event *event);
    const char *(*wait_for_stream)(struct gpu_stream *stream);
};

extern const struct gpu_runtime gpu_runtime;
