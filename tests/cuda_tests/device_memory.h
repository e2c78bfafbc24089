/* A test's own memory on a GPU, real or emulated. It has guard bytes on both sides. */
#pragma once

#include "gpu/runtime.h"

struct device_memory {
    unsigned index;
    size_t size;
    gpu_address whole;
    void *start; /* not for the host to follow */
};

/* It starts `shift` bytes past an aligned address. */
struct device_memory device_memory_new(unsigned index, size_t size, size_t shift);
/* Whether it holds these bytes, and the guards are whole. */
bool device_memory_equals(const struct device_memory *memory, const void *bytes);
void device_memory_free(const struct device_memory *memory);
