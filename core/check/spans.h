/* Shares many arrays among threads, in spans whose bounds do not depend on the number of threads. */
#pragma once

#include "engine/engine.h"

enum {
    SPAN_ELEMENTS = 1 << 21,
    BLOCK_BYTES = SWEEP_BUFFER_BYTES / 4, /* a job works through its span in blocks that stay in the cache */
};

struct span {
    size_t array;    /* which of the plan's */
    uint64_t number; /* among the spans of all arrays */
    uint64_t first, end;
    char *buffer; /* of SWEEP_BUFFER_BYTES */
};

/* Zero-initialise to start. */
struct span_plan {
    VECTOR(uint64_t) counts; /* of each array's elements */
    VECTOR(uint64_t) ends;   /* of each array's spans */
    uint64_t total;          /* of spans */
};

bool span_plan_add(struct span_plan *plan, uint64_t count, struct arena *arena, struct error *error);

typedef bool span_job(void *context, const struct span *span, struct error *error);
bool span_plan_run(const struct span_plan *plan, const struct engine *engine, span_job *job, void *context,
                   struct error *error);

/* Asks for the sources of the next span of `array`, and of this one if it is the first. */
void span_prefetch(const struct span *span, const struct array *array);
/* How many elements fill a block, in the wider of two types. */
uint64_t block_elements(enum dtype dtype, enum dtype other);
