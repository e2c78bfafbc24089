/* The seam between the engine and the device that does the work. */
#pragma once

#include "catalog/array.h"

/* A work item is a run of an array's elements and the memory that they go to. Every back end gives the
 * same bytes for it, from any number of threads at once. */
struct backend {
    const char *name;
    const char *(*instruction_set)(void);
    array_reader *run;
    /* A hint that a run will be wanted soon. */
    void (*prefetch)(const struct array *array, uint64_t first, uint64_t count);
};

extern const struct backend cpu_backend;
