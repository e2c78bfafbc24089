/* How the back end treats a GPU, which only the emulated one shows: what it launches and takes, what it waits
 * for, and what it does when a call fails. */
#include "check.h"
#include "device_memory.h"
#include "emulator.h"
#include "engine/fill.h"
#include "trees.h"

#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SMALL_BYTES = 64 << 10 };

static struct error error;
static struct engine engine;

static void start(enum engine_device device, unsigned threads, uint64_t memory_bytes)
{
    CHECK_DONE(engine_start(&engine, &(struct engine_settings){ threads, device, 0, memory_bytes }, &error),
               &error);
}

static void finish(void)
{
    engine_stop(&engine);
    trees_clear();
    CHECK(!emulator.live_objects && emulator_current_device() == -1);
    emulator = (struct emulator){ .capacity_bytes = UINT64_C(80) << 30 };
}

static const struct array *new_cast(uint64_t count)
{
    return array_cast(trees_leaf(DTYPE_F32, SHAPE(count), false), DTYPE_BF16, IN_TREES);
}

static void check_host_fill(const struct array *array)
{
    struct work_item fill = work_item_whole(array, "weight", trees_allocate(array_bytes(array)));
    CHECK_DONE(engine_fill(&engine, &fill, 1, FILL_HOST, &error), &error);
    CHECK(memcmp(fill.out, trees_expected(array), array_bytes(array)) == 0);
}

static bool fill_gpu(const struct array *array, const struct device_memory *memory)
{
    struct work_item fill = work_item_whole(array, "weight", memory->start);
    return engine_fill(&engine, &fill, 1, (int)memory->index, &error);
}

static void check_and_free(const struct array *array, const struct device_memory *memory)
{
    CHECK(device_memory_equals(memory, trees_expected(array)));
    device_memory_free(memory);
}

static void auto_does_not_start_cuda_for_the_host(void)
{
    start(ENGINE_AUTO, 2, 0);
    check_host_fill(trees_fold(trees_leaf(DTYPE_BF16, SHAPE(64, 64), false), 8, false, false));
    CHECK(!emulator.calls && strcmp(engine_device_name(&engine), "cpu") == 0);
    finish();
}

static void small_arrays_share_a_launch(void)
{
    struct node file = { 0 };
    char *expected = trees_allocate(100 * 66);
    for (size_t i = 0; i < 100; i++, file.size += 66) {
        struct extent extent = { file.size, new_cast(33), "weight" };
        memcpy(expected + file.size, trees_expected(extent.array), 66);
        CHECK(vector_push(&trees_arena, &file.extents, extent, &error));
    }
    start(ENGINE_CUDA, 1, 1 << 20);
    char *out = trees_allocate(file.size);
    CHECK_DONE(engine_read(&engine, &file, 1, file.size - 2, out, NULL, &error), &error);
    CHECK(memcmp(out, expected + 1, file.size - 2) == 0 && emulator.launches == 1);
    finish();
}

static void a_fill_of_the_gpu_waits_for_the_caller_and_brings_nothing_back(void)
{
    const struct array *array = new_cast(100000);
    struct device_memory memory = device_memory_new(1, array_bytes(array), 0);
    void *previous;
    start(ENGINE_AUTO, 1, SMALL_BYTES);
    emulator.uploaded_bytes = 0;
    emulator_clear_later((uintptr_t)memory.start, memory.size);
    CHECK(!gpu_runtime.enter(0, &previous));
    CHECK_DONE(fill_gpu(array, &memory), &error);
    CHECK(emulator_current_device() == 0 && emulator.downloaded_bytes <= 16);
    CHECK(!fill_gpu(array, &(struct device_memory){ .index = 0, .start = memory.start }) &&
          error.kind == ERROR_USAGE);
    CHECK(emulator.uploaded_bytes < array_bytes(array) * 5 / 4); /* it was narrowed first */
    gpu_runtime.leave(previous);
    check_and_free(array, &memory);
    finish();
}

static void an_adapters_factor_is_uploaded_once(void)
{
    enum { ROWS = 600, COLUMNS = 128, RANK = 32 };
    const struct array *fold =
        trees_fold(trees_leaf(DTYPE_F32, SHAPE(ROWS, COLUMNS), false), RANK, false, false);
    start(ENGINE_CUDA, 1, SMALL_BYTES);
    check_host_fill(fold);
    CHECK(emulator.launches > 30 && emulator.uploaded_bytes < array_bytes(fold) + 30 * RANK * COLUMNS * 2);
    finish();
}

static void engines_share_the_bound_on_memory(void)
{
    struct engine other;
    start(ENGINE_CUDA, 8, 3 * SMALL_BYTES);
    CHECK_DONE(engine_start(&other, &engine.settings, &error), &error);
    struct work_item fill = work_item_whole(new_cast(1 << 20), "weight", trees_allocate(2 << 20));
    check_host_fill(fill.array);
    CHECK_DONE(engine_fill(&other, &fill, 1, FILL_HOST, &error), &error);
    CHECK(emulator.launches && emulator.peak_bytes <= 3 * SMALL_BYTES);
    engine_stop(&other);
    CHECK(!engine_start(&other, &(struct engine_settings){ 1, ENGINE_CUDA, 0, 1 }, &error) &&
          error.kind == ERROR_USAGE);
    engine_stop(&other);
    finish();
}

static void a_crowded_gpu_keeps_most_of_its_room(void)
{
    emulator.capacity_bytes = 1 << 20;
    start(ENGINE_CUDA, 4, UINT64_MAX);
    check_host_fill(new_cast(1 << 19));
    CHECK(emulator.launches && emulator.peak_bytes <= emulator.capacity_bytes / 4);
    finish();

    start(ENGINE_CUDA, 4, 4 * SMALL_BYTES);
    emulator.capacity_bytes = emulator.used_bytes; /* training takes the rest */
    check_host_fill(new_cast(1 << 19));
    CHECK(emulator.downloaded_bytes >= 1 << 20);
    finish();
}

static void an_unreadable_source_is_named_and_harms_no_later_read(void)
{
    const struct array *array = trees_fold(trees_leaf(DTYPE_F32, SHAPE(8, 8), false), 2, false, false);
    struct blob *factor = array->fold->update.down->kind == ARRAY_CAST
                              ? array->fold->update.down->map.source->stored.blob
                              : array->fold->update.down->stored.blob;
    struct device_memory memory = device_memory_new(0, array_bytes(array), 0);
    start(ENGINE_AUTO, 1, SMALL_BYTES);
    factor->offset += UINT64_C(1) << 40;
    CHECK(!fill_gpu(array, &memory) && strcmp(error.message, "weight: a source is cut short") == 0);
    factor->offset -= UINT64_C(1) << 40;
    CHECK_DONE(fill_gpu(array, &memory), &error);
    check_and_free(array, &memory);
    finish();
}

/* Returns whether the work came as far as the failing call. */
static bool survives_failure(uint64_t call, bool recovers, bool is_for_host)
{
    const struct array *array = array_cast(
        trees_fold(trees_leaf(DTYPE_F32, SHAPE(150, 64), false), 2, false, false), DTYPE_BF16, IN_TREES);
    struct device_memory memory = device_memory_new(0, array_bytes(array), 0);
    struct engine_settings settings = { 1, is_for_host ? ENGINE_CUDA : ENGINE_AUTO, 0, SMALL_BYTES };
    emulator.calls = 0;
    emulator.fails_at = call;
    emulator.recovers = recovers;
    bool is_done = engine_start(&engine, &settings, &error) && (is_for_host || fill_gpu(array, &memory));
    CHECK(is_done || strstr(error.message, "cuda:0 cannot be used: an emulated failure"));
    for (int i = 0; is_done && is_for_host && i < 2; i++)
        check_host_fill(array);
    bool has_failed = emulator.calls >= call;
    emulator.fails_at = 0;
    CHECK(!is_done || is_for_host || device_memory_equals(&memory, trees_expected(array)));
    device_memory_free(&memory);
    finish();
    return has_failed;
}

static void each_failing_call_gives_the_same_bytes_or_an_error(void)
{
    for (unsigned variant = 0; variant < 4; variant++) {
        uint64_t call = 1;
        while (survives_failure(call, variant & 1, variant & 2))
            call++;
        CHECK(call > 30);
    }
}

static void threads_finish_on_the_cpu_after_a_failure(void)
{
    for (uint64_t later = 1; later < 3000; later *= 3) {
        start(ENGINE_CUDA, 4, 3 * SMALL_BYTES);
        emulator.fails_at = emulator.calls + later;
        check_host_fill(new_cast(1 << 19));
        finish();
    }
}

static void a_forked_child_keeps_off_the_gpu(void)
{
    start(ENGINE_CUDA, 1, SMALL_BYTES);
    pid_t child = fork();
    if (!child) {
        uint64_t calls = emulator.calls;
        check_host_fill(new_cast(1000));
        engine_stop(&engine);
        _exit(emulator.calls != calls);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    finish();
}

int main(void)
{
    RUN(auto_does_not_start_cuda_for_the_host);
    RUN(small_arrays_share_a_launch);
    RUN(a_fill_of_the_gpu_waits_for_the_caller_and_brings_nothing_back);
    RUN(an_adapters_factor_is_uploaded_once);
    RUN(engines_share_the_bound_on_memory);
    RUN(a_crowded_gpu_keeps_most_of_its_room);
    RUN(an_unreadable_source_is_named_and_harms_no_later_read);
    RUN(each_failing_call_gives_the_same_bytes_or_an_error);
    RUN(threads_finish_on_the_cpu_after_a_failure);
    RUN(a_forked_child_keeps_off_the_gpu);
    return 0;
}
