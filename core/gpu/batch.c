#include "gpu/batch.h"

static uint64_t aligned(uint64_t size)
{
    return divide_up(size, BATCH_ALIGNMENT) * BATCH_ALIGNMENT;
}

static void check_room(struct batch *batch)
{
    struct batch_use *use = &batch->use;
    use->is_overfull |= use->input_bytes + batch->ops.count * sizeof(struct gpu_op) + use->temporary_bytes >
                            batch->work.size ||
                        BATCH_DOUBT_BYTES + use->result_bytes > batch->results.size;
}

struct gpu_value batch_load(struct batch *batch, const struct array *array, uint64_t first, uint64_t count)
{
    struct load load = { array, first, count, batch->use.input_bytes };
    batch->use.input_bytes += aligned(count * dtype_size(array->dtype));
    batch->use.is_overfull |= !vector_push(&batch->arena, &batch->loads, load, &batch->ignored);
    check_room(batch);
    return (struct gpu_value){ batch->work.address + load.offset, 0 };
}

gpu_address batch_temporary(struct batch *batch, uint64_t size)
{
    batch->use.temporary_bytes += aligned(size);
    check_room(batch);
    return batch->work.address + batch->work.size - batch->use.temporary_bytes;
}

gpu_address batch_result(struct batch *batch, void *out, uint64_t size)
{
    struct delivery delivery = { out, BATCH_DOUBT_BYTES + batch->use.result_bytes, size };
    batch->use.result_bytes += aligned(size);
    batch->use.is_overfull |= !vector_push(&batch->arena, &batch->deliveries, delivery, &batch->ignored);
    check_room(batch);
    return batch->results.address + delivery.offset;
}

static uint64_t count_blocks(const struct gpu_op *op)
{
    enum { THREAD_ELEMENTS = 8 };
    if (op->kind == GPU_FOLD)
        return divide_up(op->fold.rows, GPU_FOLD_BLOCK_ROWS) *
               divide_up(op->fold.columns, GPU_FOLD_BLOCK_COLUMNS);
    bool has_long_sums = op->kind == GPU_GAINS || op->kind == GPU_TILES;
    return divide_up(op->count, GPU_BLOCK_THREADS * (has_long_sums ? 1 : THREAD_ELEMENTS));
}

struct gpu_value batch_add(struct batch *batch, struct gpu_op op, const struct gpu_value inputs[3])
{
    for (size_t i = 0; i < COUNT_OF(op.in); i++) {
        op.in[i] = inputs[i].address;
        op.stage = (uint32_t)max_u64(op.stage, inputs[i].stage);
    }
    op.blocks = (uint32_t)count_blocks(&op);
    batch->use.stages = (uint32_t)max_u64(batch->use.stages, op.stage + 1);
    batch->use.is_overfull |= !vector_push(&batch->arena, &batch->ops, op, &batch->ignored);
    check_room(batch);
    return (struct gpu_value){ op.out, op.stage + 1 };
}

struct batch_mark batch_mark(const struct batch *batch)
{
    return (struct batch_mark){ batch->use, batch->ops.count, batch->loads.count, batch->deliveries.count };
}

void batch_take_back(struct batch *batch, const struct batch_mark *mark)
{
    batch->use = mark->use;
    batch->ops.count = mark->ops;
    batch->loads.count = mark->loads;
    batch->deliveries.count = mark->deliveries;
}

void batch_clear(struct batch *batch)
{
    arena_destroy(&batch->arena);
    *batch = (struct batch){ .work = batch->work,
                             .results = batch->results,
                             .factor = batch->factor,
                             .use.factor_serial = batch->use.factor_serial };
}
