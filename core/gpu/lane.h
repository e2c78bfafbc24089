/* A stream with its own memory, which one thread uses at a time. The thread reads into one pinned buffer
 * while the other is uploaded, and the copies and kernels of different lanes overlap. */
#pragma once

#include "gpu/batch.h"
#include "gpu/runtime.h"

enum { LANE_LEAST_BYTES = 64 << 10, LANE_SLOTS = 2 };

struct lane {
    struct batch batch;
    const char *failure; /* the device's first; the lane then does nothing more */
    bool is_doubted;     /* the device has met a value that the CPU must judge */

    struct gpu_stream *stream;
    gpu_address memory;
    void *pinned; /* the slots, and then a copy of the results */
    struct gpu_event *slot_sent[LANE_SLOTS];
    size_t slot_bytes;
    unsigned slot;                 /* the one being filled */
    uint64_t slot_start, slot_end; /* what it holds of the work area */
    bool must_reset_doubt;
};

/* Takes `size` bytes of the GPU's memory, or less if it has no more. After a failure, nothing is held. */
bool lane_init(struct lane *lane, uint64_t size);
void lane_destroy(struct lane *lane);

/* Reads the batch's new loads and starts their upload. False if a source fails; the device only sets
 * `failure`. */
bool lane_load(struct lane *lane, struct error *error);
/* Starts the batch and empties it. Waits only if it has results to deliver. */
void lane_launch(struct lane *lane);
/* Launches, and waits for all. */
void lane_finish(struct lane *lane);
/* Forgets the batch and the doubt. Nothing is running afterwards. */
void lane_abandon(struct lane *lane);
