#include "gpu/gpu.h"

#include "gpu/lane.h"
#include "gpu/plan.h"

/* Work on a row of `count` elements or tiles, any run of which can be planned by itself. */
struct task {
    void (*plan)(struct batch *batch, const struct task *task, planner *fetch, uint64_t at, uint64_t count);
    const void *subject;
    uint64_t first, count;
    void *out;
};

/* Adds a task to the lane's batches, in the largest steps that fit. Where not even one element fits, as in a
 * mean of many folds, the CPU computes. */
static bool add_task(struct lane *lane, const struct task *task, planner *fetch, struct error *error)
{
    struct batch *batch = &lane->batch;
    uint64_t step = batch->work.size;
    for (uint64_t at = 0; at < task->count && !lane->failure && !lane->is_doubted;) {
        struct batch_mark mark = batch_mark(batch);
        step = min_u64(min_u64(step, batch->work.size), task->count - at);
        task->plan(batch, task, fetch, at, step);
        if (!batch->use.is_overfull) {
            if (!lane_load(lane, error))
                return false;
            at += step;
            step *= 2;
            continue;
        }
        batch_take_back(batch, &mark);
        if (batch->ops.count)
            lane_launch(lane);
        else if (step > 1)
            step /= 2;
        else if (fetch != plan_upload)
            fetch = plan_upload;
        else
            return error_set(error, ERROR_SYSTEM, "out of memory");
    }
    return true;
}

enum outcome { OUTCOME_DONE, OUTCOME_DOUBTED, OUTCOME_FAILED };

static enum outcome conclude(const struct loan *loan, bool is_added, struct error *error)
{
    struct lane *lane = loan->lane;
    if (is_added)
        lane_finish(lane);
    bool is_doubted = lane->is_doubted;
    if (!is_added || is_doubted || lane->failure)
        lane_abandon(lane);
    return !gpu_give_back(loan, error) || !is_added ? OUTCOME_FAILED
           : is_doubted                             ? OUTCOME_DOUBTED
                                                    : OUTCOME_DONE;
}

static void plan_read(struct batch *batch, const struct task *task, planner *fetch, uint64_t at,
                      uint64_t count)
{
    const struct array *array = task->subject;
    size_t size = dtype_size(array->dtype);
    fetch(batch, array, task->first + at, count,
          batch_result(batch, (char *)task->out + at * size, count * size));
}

static void plan_write(struct batch *batch, const struct task *task, planner *fetch, uint64_t at,
                       uint64_t count)
{
    const struct array *array = task->subject;
    fetch(batch, array, task->first + at, count, (uintptr_t)task->out + at * dtype_size(array->dtype));
}

static enum outcome run_items(struct gpu *gpu, const struct work_item *items, size_t count, bool is_for_host,
                              planner *fetch, struct error *error)
{
    struct loan loan;
    if (!gpu_borrow(gpu, &loan, error))
        return OUTCOME_FAILED;
    bool is_added = true;
    for (const struct work_item *item = items; is_added && item < items + count; item++) {
        struct task task = { is_for_host ? plan_read : plan_write, item->array, item->first, item->count,
                             item->out };
        is_added = add_task(loan.lane, &task, fetch, error) || work_item_blame(item, error);
    }
    return conclude(&loan, is_added, error);
}

bool gpu_read(struct gpu *gpu, const struct work_item *items, size_t count)
{
    struct error ignored = { 0 };
    return run_items(gpu, items, count, true, plan_array, &ignored) == OUTCOME_DONE;
}

/* A kernel that wrote to a wrong address would end the caller's own use of the GPU. */
static bool check_target(const struct loan *loan, const struct work_item *item, struct error *error)
{
    size_t size = dtype_size(item->array->dtype);
    if (item->count && !gpu_owns(loan, item->out, item->count * size))
        error_set(error, ERROR_USAGE, "the memory given for it is not all on %s", gpu_name(loan->gpu));
    else if (item->count && (uintptr_t)item->out % size)
        error_set(error, ERROR_USAGE, "the GPU memory given for it is not aligned to its %zu-byte elements",
                  size);
    else
        return true;
    return work_item_blame(item, error);
}

bool gpu_prepare_writes(struct gpu *gpu, const struct work_item *items, size_t count, struct error *error)
{
    struct loan loan;
    if (!gpu_borrow(gpu, &loan, error))
        return false;
    bool is_good = !(loan.lane->failure = gpu_runtime.wait_for_device());
    for (size_t i = 0; is_good && i < count; i++)
        is_good = check_target(&loan, &items[i], error);
    return gpu_give_back(&loan, error) && is_good;
}

bool gpu_write(struct gpu *gpu, const struct work_item *items, size_t count, enum engine_device device,
               struct error *error)
{
    static planner *const planners[] = {
        [ENGINE_AUTO] = plan_for_speed, [ENGINE_CPU] = plan_upload, [ENGINE_CUDA] = plan_array
    };
    enum outcome outcome = run_items(gpu, items, count, false, planners[device], error);
    if (outcome == OUTCOME_DOUBTED)
        outcome = run_items(gpu, items, count, false, plan_upload, error);
    return outcome == OUTCOME_DONE;
}

static bool run_task(struct gpu *gpu, const struct task *task)
{
    struct error ignored = { 0 };
    struct loan loan;
    return gpu_borrow(gpu, &loan, &ignored) &&
           conclude(&loan, add_task(loan.lane, task, plan_array, &ignored), &ignored) == OUTCOME_DONE;
}

static void plan_tiles(struct batch *batch, const struct task *task, planner *fetch, uint64_t at,
                       uint64_t count)
{
    const struct array *const *arrays = task->subject;
    struct gpu_value inputs[3] = { 0 };
    for (size_t i = 0; i < 2; i++)
        inputs[i] = fetch(batch, arrays[i], task->first + at * TILE_ELEMENTS, count * TILE_ELEMENTS, 0);
    struct gpu_op op = { .out = batch_result(batch, (struct tile_sums *)task->out + at,
                                             count * sizeof(struct tile_sums)),
                         .kind = GPU_TILES,
                         .from = arrays[0]->dtype,
                         .to = arrays[1]->dtype,
                         .count = (uint32_t)(count * TILE_LANES) };
    batch_add(batch, op, inputs);
}

bool gpu_sum_tiles(struct gpu *gpu, const struct array *const arrays[2], uint64_t first, uint64_t count,
                   struct tile_sums *out)
{
    return dtype_is_castable(arrays[0]->dtype) && dtype_is_castable(arrays[1]->dtype) &&
           run_task(gpu, &(struct task){ plan_tiles, arrays, first, count, out });
}

static void plan_survey(struct batch *batch, const struct task *task, planner *fetch, uint64_t at,
                        uint64_t count)
{
    const struct gpu_survey *survey = task->subject;
    struct gpu_value inputs[3] = { fetch(batch, survey->values, task->first + at, count, 0) };
    struct gpu_op op = { .kind = GPU_SCAN, .from = survey->values->dtype, .count = (uint32_t)count };
    if (survey->must_be_finite)
        batch_add(batch, op, inputs);
    op.kind = GPU_COMPARE;
    for (size_t i = 0; i < survey->copy_count; i++) {
        inputs[1] = fetch(batch, survey->copies[i], task->first + at, count, 0);
        op.to = survey->copies[i]->dtype;
        batch_add(batch, op, inputs);
    }
}

bool gpu_confirm(struct gpu *gpu, const struct gpu_survey *survey, uint64_t first, uint64_t count)
{
    bool is_for_gpu =
        dtype_is_castable(survey->values->dtype) && (survey->must_be_finite || survey->copy_count);
    for (size_t i = 0; i < survey->copy_count; i++)
        is_for_gpu &= dtype_is_castable(survey->copies[i]->dtype);
    return is_for_gpu && run_task(gpu, &(struct task){ plan_survey, survey, first, count, NULL });
}
