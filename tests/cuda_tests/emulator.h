/* A gpu_runtime that runs the kernel's source on the CPU, and aborts on any misuse. It has two GPUs.
 *
 * A program that knows nothing of it is steered by two variables: EMULATED_GPU_FAILS_AT sets `fails_at`, and
 * the file that EMULATED_GPU_REPORT names gets the numbers of calls, launches and doubts at exit. */
#pragma once

#include "gpu/runtime.h"

struct emulator {
    uint64_t fails_at;        /* the number of the call that fails, from 1; or 0 */
    bool recovers;            /* later calls work again */
    uint64_t capacity_bytes;  /* of the memory */
    uint64_t calls, launches; /* `calls` counts those that can fail */
    uint64_t uploaded_bytes, downloaded_bytes, doubts;
    uint64_t used_bytes, peak_bytes, live_objects;
};

/* Only for when no other thread uses the runtime. */
extern struct emulator emulator;

/* Stands for the caller's own stream: clears the memory at the next wait for the device, or else before a
 * download of as much. */
void emulator_clear_later(gpu_address memory, size_t size);
/* This thread's, or -1. */
int emulator_current_device(void);
