/* Every use of the lane's GPU memory is on its one stream, so a batch may take the memory of the one before
 * without a wait. Only the pinned buffers, which the host writes and reads, need one. */
#include "gpu/lane.h"

#include "engine/cpu.h"

#include <string.h>

/* Large enough that the driver's lock, taken for each copy, does not limit sixteen lanes. */
enum { MOST_SLOT_BYTES = 2 << 20, MOST_RESULT_BYTES = (4 << 20) + (64 << 10), REGION_ALIGNMENT = 256 };

#define CALL(lane, function, ...)                                                                            \
    ((lane)->failure = (lane)->failure ? (lane)->failure : gpu_runtime.function(__VA_ARGS__))

static uint64_t whole_regions(uint64_t size)
{
    return size - size % REGION_ALIGNMENT;
}

bool lane_init(struct lane *lane, uint64_t size)
{
    *lane = (struct lane){ .must_reset_doubt = true };
    while ((lane->failure = gpu_runtime.allocate(size, &lane->memory)) && size / 2 >= LANE_LEAST_BYTES)
        size /= 2;
    struct batch *batch = &lane->batch;
    batch->results = (struct region){ lane->memory, min_u64(whole_regions(size / 7), MOST_RESULT_BYTES) };
    batch->factor = (struct region){ lane->memory + batch->results.size, whole_regions(size / 3) };
    batch->work = (struct region){ batch->factor.address + batch->factor.size,
                                   whole_regions(size) - batch->results.size - batch->factor.size };
    lane->slot_bytes = min_u64(whole_regions(size / 8), MOST_SLOT_BYTES);
    CALL(lane, pin, LANE_SLOTS * lane->slot_bytes + batch->results.size, &lane->pinned);
    CALL(lane, new_stream, &lane->stream);
    for (size_t i = 0; i < LANE_SLOTS; i++)
        CALL(lane, new_event, &lane->slot_sent[i]);
    if (lane->failure)
        lane_destroy(lane);
    return !lane->failure;
}

void lane_destroy(struct lane *lane)
{
    for (size_t i = 0; i < LANE_SLOTS; i++)
        gpu_runtime.free_event(lane->slot_sent[i]);
    gpu_runtime.free_stream(lane->stream);
    gpu_runtime.unpin(lane->pinned);
    gpu_runtime.deallocate(lane->memory);
}

static char *slot_memory(const struct lane *lane, unsigned slot)
{
    return (char *)lane->pinned + slot * lane->slot_bytes;
}

static void send_slot(struct lane *lane)
{
    if (lane->slot_end == lane->slot_start)
        return;
    CALL(lane, upload, lane->stream, lane->batch.work.address + lane->slot_start,
         slot_memory(lane, lane->slot), lane->slot_end - lane->slot_start);
    CALL(lane, record, lane->stream, lane->slot_sent[lane->slot]);
    lane->slot = (lane->slot + 1) % LANE_SLOTS;
    lane->slot_start = lane->slot_end = 0;
}

/* Pinned room for the work area's bytes from `offset` on, or for as many as it leaves in `*size`. Offsets
 * rise within a batch, so neighbours share one copy. NULL if the device has failed. */
static void *stage(struct lane *lane, uint64_t offset, uint64_t *size)
{
    if (offset >= lane->slot_start + lane->slot_bytes)
        send_slot(lane);
    if (lane->slot_end == lane->slot_start) {
        CALL(lane, wait_for_event, lane->slot_sent[lane->slot]);
        lane->slot_start = offset;
    }
    *size = min_u64(*size, lane->slot_start + lane->slot_bytes - offset);
    lane->slot_end = offset + *size;
    return lane->failure ? NULL : slot_memory(lane, lane->slot) + (offset - lane->slot_start);
}

bool lane_load(struct lane *lane, struct error *error)
{
    vector_each (load, &lane->batch.loads) {
        size_t width = dtype_size(load->array->dtype);
        for (uint64_t done = 0, size; done < load->count; done += size / width) {
            size = (load->count - done) * width;
            void *room = stage(lane, load->offset + done * width, &size);
            if (room && !cpu_read(load->array, load->first + done, size / width, room, error))
                return false;
        }
    }
    lane->batch.loads.count = 0;
    return true;
}

static void stage_op(struct lane *lane, uint64_t offset, const struct gpu_op *op)
{
    for (uint64_t done = 0, size; done < sizeof *op; done += size) {
        size = sizeof *op - done;
        void *room = stage(lane, offset + done, &size);
        if (room)
            memcpy(room, (const char *)op + done, size);
    }
}

static void reset_doubt(struct lane *lane)
{
    char *copy = slot_memory(lane, LANE_SLOTS);
    memset(copy, 0, BATCH_DOUBT_BYTES);
    CALL(lane, upload, lane->stream, lane->batch.results.address, copy, BATCH_DOUBT_BYTES);
    lane->must_reset_doubt = false;
}

static void launch_stages(struct lane *lane)
{
    struct batch *batch = &lane->batch;
    struct gpu_launch *launches =
        arena_array(&batch->arena, batch->use.stages, sizeof *launches, &batch->ignored);
    if (!launches) {
        lane->failure = "the host is out of memory";
        return;
    }
    uint64_t offset = batch->use.input_bytes;
    for (uint32_t i = 0; i < batch->use.stages; i++) {
        launches[i] =
            (struct gpu_launch){ .ops = batch->work.address + offset, .doubt = batch->results.address };
        vector_each (op, &batch->ops) {
            if (op->stage != i)
                continue;
            op->first_block = launches[i].blocks;
            launches[i].blocks += op->blocks;
            launches[i].op_count++;
            stage_op(lane, offset, op);
            offset += sizeof *op;
        }
    }
    send_slot(lane);
    for (uint32_t i = 0; i < batch->use.stages; i++)
        CALL(lane, launch, lane->stream, &launches[i]);
}

static void deliver(struct lane *lane)
{
    const struct batch *batch = &lane->batch;
    char *copy = slot_memory(lane, LANE_SLOTS);
    CALL(lane, download, lane->stream, copy, batch->results.address,
         BATCH_DOUBT_BYTES + batch->use.result_bytes);
    if (CALL(lane, wait_for_stream, lane->stream))
        return;
    lane->is_doubted = *(const uint32_t *)copy != 0;
    vector_each (delivery, &batch->deliveries)
        memcpy(delivery->out, copy + delivery->offset, delivery->size);
}

static void launch(struct lane *lane, bool waits)
{
    if (lane->must_reset_doubt)
        reset_doubt(lane);
    launch_stages(lane);
    if (waits)
        deliver(lane);
    batch_clear(&lane->batch);
}

void lane_launch(struct lane *lane)
{
    launch(lane, lane->batch.deliveries.count > 0);
}

void lane_finish(struct lane *lane)
{
    launch(lane, true);
}

void lane_abandon(struct lane *lane)
{
    const char *failure = gpu_runtime.wait_for_stream(lane->stream);
    lane->failure = lane->failure ? lane->failure : failure;
    lane->slot_start = lane->slot_end = 0;
    lane->is_doubted = false;
    lane->must_reset_doubt = true;
    lane->batch.use.factor_serial = 0;
    batch_clear(&lane->batch);
}
