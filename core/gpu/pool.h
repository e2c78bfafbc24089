/* An open GPU, and the lanes that it lends to threads. Thread-safe. */
#pragma once

#include "base/error.h"

#include <stdint.h>

struct gpu_settings {
    unsigned index, threads;
    uint64_t memory_bytes; /* or 0 for the default */
};

/* The same settings give the same GPU, so that the bound on memory holds for all the checkpoints of a run. */
struct gpu *gpu_open(const struct gpu_settings *settings, struct error *error);
/* Takes NULL too. */
void gpu_close(struct gpu *gpu);
/* Such as "cuda:0 (NVIDIA H100)". */
const char *gpu_name(const struct gpu *gpu);

struct loan {
    struct gpu *gpu;
    struct lane *lane;
    void *previous_device;
};

/* Waits for a lane, and makes the GPU this thread's device. Fails for good once the device has failed. */
bool gpu_borrow(struct gpu *gpu, struct loan *loan, struct error *error);
/* The lane must be idle. False if the device failed meanwhile. */
bool gpu_give_back(const struct loan *loan, struct error *error);
/* Whether memory is this GPU's. The thread must hold a loan. */
bool gpu_owns(const struct loan *loan, const void *memory, uint64_t size);
