/* The work that a lane gathers for its next launches, and the GPU memory that this takes. Adding to a batch
 * reads nothing and calls no device, so whatever does not fit can be taken back. */
#pragma once

#include "catalog/array.h"
#include "gpu/op.h"

enum { BATCH_ALIGNMENT = 16, BATCH_DOUBT_BYTES = BATCH_ALIGNMENT };

/* Elements that the CPU reads, and that are then uploaded. */
struct load {
    const struct array *array;
    uint64_t first, count;
    uint64_t offset; /* in the work area */
};

/* Results that go to the host's memory. */
struct delivery {
    void *out;
    uint64_t offset, size;
};

struct region {
    gpu_address address;
    uint64_t size;
};

struct batch_use {
    uint64_t input_bytes, temporary_bytes, result_bytes;
    uint64_t factor_serial; /* of the fold whose factor is in that region, or 0 */
    uint32_t factor_stage, stages;
    bool needs_factor; /* so no other may take its place */
    bool is_overfull;
};

struct batch {
    struct region work; /* loads and then the table of operations from its start, temporaries from its end */
    struct region results; /* after the doubt */
    struct region factor;  /* outlasts the batch, since every band of a weight's rows needs the same */
    struct arena arena;
    VECTOR(struct gpu_op) ops;
    VECTOR(struct load) loads;
    VECTOR(struct delivery) deliveries;
    struct batch_use use;
    struct error ignored; /* lack of memory only makes the batch overfull */
};

/* Elements in the GPU's memory, once `stage` launches have run. */
struct gpu_value {
    gpu_address address;
    uint32_t stage;
};

/* None of these fails: they mark the batch as overfull, and what they return is then of no use. */
struct gpu_value batch_load(struct batch *batch, const struct array *array, uint64_t first, uint64_t count);
gpu_address batch_temporary(struct batch *batch, uint64_t size);
/* Memory whose bytes are copied to `out` after the launches. */
gpu_address batch_result(struct batch *batch, void *out, uint64_t size);
/* Fills in the inputs, the stage and the blocks. Unused inputs are zero. */
struct gpu_value batch_add(struct batch *batch, struct gpu_op op, const struct gpu_value inputs[3]);

struct batch_mark {
    struct batch_use use;
    size_t ops, loads, deliveries;
};

struct batch_mark batch_mark(const struct batch *batch);
void batch_take_back(struct batch *batch, const struct batch_mark *mark);
/* Empties it, but for the factor. */
void batch_clear(struct batch *batch);
