/* The CUDA back end against the CPU's, on a real GPU or the emulated one. It is called directly, so that no
 * fall-back can hide a failure. The argument is the number of random trees. */
#include "check.h"
#include "check/change.h"
#include "device_memory.h"
#include "engine/fill.h"
#include "gpu/gpu.h"
#include "trees.h"

static struct error error;
static struct gpu *gpus[3]; /* from the least memory up */
static unsigned long rounds;

static struct gpu *any_gpu(void)
{
    return gpus[trees_random_below(COUNT_OF(gpus))];
}

static bool writes(struct gpu *gpu, struct work_item item, const char *expected)
{
    size_t width = dtype_size(item.array->dtype);
    struct device_memory memory = device_memory_new(0, item.count * width, trees_random_below(4) * width);
    item.out = memory.start;
    CHECK_DONE(gpu_prepare_writes(gpu, &item, 1, &error), &error);
    bool is_written = gpu_write(gpu, &item, 1, trees_random_below(4) ? ENGINE_CUDA : ENGINE_AUTO, &error);
    CHECK(!is_written || !expected || device_memory_equals(&memory, expected + item.first * width));
    device_memory_free(&memory);
    return is_written;
}

static void check_run(struct gpu *gpu, struct work_item item, const char *expected)
{
    size_t width = dtype_size(item.array->dtype), size = item.count * width;
    char *out = item.out = (char *)trees_allocate(size + 1) + 1; /* the host's memory need not be aligned */
    CHECK(gpu_read(gpu, &item, 1));
    CHECK(memcmp(out, expected + item.first * width, size) == 0 && !out[-1] && !out[size]);
    CHECK_DONE(writes(gpu, item, expected), &error);
}

static void check_whole(struct gpu *gpu, const struct array *array)
{
    const char *expected = trees_expected(array);
    CHECK_DONE(expected, &trees_error);
    check_run(gpu, (struct work_item){ .array = array, .count = array->count }, expected);
}

static void random_trees_give_the_cpus_bytes(void)
{
    unsigned long compared = 0;
    for (unsigned long round = 0; round < rounds; round++, trees_clear()) {
        const struct array *array = trees_random();
        const char *expected = trees_expected(array);
        struct work_item item = { .array = array, .count = array->count };
        if (!expected) /* it overflows fp16 */
            continue;
        check_run(any_gpu(), item, expected);
        item.first = trees_random_below(array->count);
        item.count = 1 + trees_random_below(array->count - item.first);
        check_run(any_gpu(), item, expected);
        compared++;
    }
    CHECK(compared > rounds * 3 / 4);
}

/* Every 16-bit pattern, and every upper half of an fp32 with the lower halves on which rounding turns. */
static const struct array *every_pattern(enum dtype dtype, bool must_fit_f16)
{
    static const uint32_t lows[] = { 0, 0x1000, 0x3000, 0x7FFF, 0x8000, 0x8001 };
    size_t size = dtype_size(dtype), count = 0;
    char *bytes = trees_allocate((COUNT_OF(lows) << 16) * size);
    for (uint32_t high = 0; high < 1 << 16; high++)
        for (size_t i = 0; i < (dtype == DTYPE_F32 ? COUNT_OF(lows) : 1); i++) {
            uint32_t bits = dtype == DTYPE_F32 ? high << 16 | lows[i] : high;
            if (!must_fit_f16 || !element_overflows_f16(element_widen(dtype, bits)))
                memcpy(bytes + count++ * size, &bits, size);
        }
    return trees_stored(dtype, SHAPE(count), bytes);
}

static void every_bit_pattern_gives_the_cpus_bytes(void)
{
    static const enum dtype dtypes[] = { DTYPE_F32, DTYPE_BF16, DTYPE_F16 };
    for (size_t from = 0; from < COUNT_OF(dtypes); from++)
        for (size_t to = 0; to < COUNT_OF(dtypes); to++)
            check_whole(gpus[2], array_cast(every_pattern(dtypes[from], dtypes[to] == DTYPE_F16), dtypes[to],
                                            IN_TREES));
    const struct array *all = every_pattern(DTYPE_BF16, false);
    const struct array *terms[] = { all, array_view(all, SHAPE(256, 256), SHAPE(1, 256), 0, IN_TREES), all };
    terms[1] = array_range(terms[1], 0, &all->shape, IN_TREES);
    check_whole(gpus[2], array_plus_one(all, IN_TREES));
    check_whole(gpus[2], array_mean(terms, COUNT_OF(terms), IN_TREES));
    check_whole(gpus[2], trees_fold(array_range(all, 0, SHAPE(512, 128), IN_TREES), 2, false, true));
    trees_clear();
}

static void folds_of_rank_128_give_the_cpus_bytes(void)
{
    for (unsigned variant = 0; variant < 4; variant++, trees_clear()) {
        const struct array *base = trees_leaf(DTYPE_BF16, SHAPE(67, 131), false);
        check_whole(gpus[1],
                    array_cast(trees_fold(base, 128, variant & 1, variant & 2), DTYPE_BF16, IN_TREES));
    }
}

static void a_mean_of_more_terms_than_fit_gives_the_cpus_bytes(void)
{
    const struct array *terms[400];
    for (size_t i = 0; i < COUNT_OF(terms); i++)
        terms[i] = trees_leaf(DTYPE_BF16, SHAPE(50), false);
    check_whole(gpus[0], array_mean(terms, COUNT_OF(terms), IN_TREES));
    trees_clear();
}

static void an_overflow_of_fp16_is_the_cpus_error(void)
{
    float values[100] = { [77] = 65520 };
    const struct array *large = trees_stored(DTYPE_F32, SHAPE(10, 10), values);
    struct low_rank_update nothing = { .down = array_range(large, 0, SHAPE(1, 10), IN_TREES),
                                       .up = array_range(large, 0, SHAPE(10, 1), IN_TREES) };
    const struct array *sources[] = { large, array_cast(large, DTYPE_BF16, IN_TREES),
                                      array_fold(large, &nothing, IN_TREES) };
    for (size_t i = 0; i < COUNT_OF(sources); i++) {
        struct work_item item = { array_cast(sources[i], DTYPE_F16, IN_TREES), 0, 100, values, "weight" };
        CHECK(!gpu_read(gpus[0], &item, 1) && !writes(gpus[0], item, NULL));
        CHECK(strstr(error.message, "weight: has a value that is too large for fp16"));
        item.count = 77;
        check_run(gpus[0], item, trees_allocate(2 * item.count));
    }
    trees_clear();
}

static void tile_sums_are_the_cpus(void)
{
    enum { TILES = 40 };
    static const enum dtype pairs[][2] = { { DTYPE_BF16, DTYPE_BF16 },
                                           { DTYPE_F32, DTYPE_BF16 },
                                           { DTYPE_F16, DTYPE_F32 } };
    for (size_t i = 0; i < COUNT_OF(pairs); i++, trees_clear()) {
        const struct array *arrays[2];
        struct operand operands[2];
        for (size_t side = 0; side < 2; side++) {
            arrays[side] = trees_leaf(pairs[i][side], SHAPE((TILES + 1) * TILE_ELEMENTS), false);
            operands[side] =
                (struct operand){ pairs[i][side], (const char *)trees_expected(arrays[side]) +
                                                      TILE_ELEMENTS * dtype_size(pairs[i][side]) };
        }
        struct tile_sums sums[TILES];
        struct change expected = { 0 }, found = { 0 };
        change_measure(&expected, operands[0], operands[1], TILES * TILE_ELEMENTS);
        CHECK(gpu_sum_tiles(gpus[i], arrays, TILE_ELEMENTS, TILES, sums));
        for (size_t tile = 0; tile < TILES; tile++)
            CHECK(change_add_tile(&found, &sums[tile]));
        CHECK(found.changed == expected.changed && found.largest == expected.largest &&
              found.squares == expected.squares && found.first_squares == expected.first_squares);
    }
}

static void a_survey_finds_one_wrong_value(void)
{
    enum { COUNT = 20000 };
    for (unsigned fault = 0; fault < 8; fault++, trees_clear()) {
        const struct array *master = trees_leaf(DTYPE_F32, SHAPE(COUNT), false);
        float *values = (float *)trees_expected(master);
        uint16_t *rounded = (uint16_t *)trees_expected(array_cast(master, DTYPE_BF16, IN_TREES));
        uint64_t at = fault & 4 ? COUNT - 1 : 1 + trees_random_below(COUNT - 1);
        bool is_special = fault & 1;
        if (is_special)
            values[at] = fault & 2 ? NAN : -INFINITY;
        else
            rounded[at] ^= 1;
        const struct array *copies[] = { master, trees_stored(DTYPE_BF16, SHAPE(COUNT), rounded) };
        struct gpu_survey survey = { trees_stored(DTYPE_F32, SHAPE(COUNT), values), true, copies,
                                     is_special ? 0 : 2 };
        CHECK(!gpu_confirm(gpus[fault % 3], &survey, 0, COUNT));
        CHECK(gpu_confirm(gpus[fault % 3], &survey, 0, at));
    }
}

static void threads_fill_the_host_and_the_gpu_under_every_setting(void)
{
    enum { FILLS = 150 };
    struct work_item on_host[FILLS], on_gpu[FILLS];
    struct device_memory memory[FILLS];
    const void *expected[FILLS];
    for (size_t i = 0; i < FILLS; i++) {
        const struct array *array =
            i == 9 ? array_cast(trees_leaf(DTYPE_F32, SHAPE(400001), true), DTYPE_BF16, IN_TREES)
                   : trees_leaf(DTYPE_U8, SHAPE(i % 11), false);
        while (i % 5 == 0 && !trees_expected(array = trees_random()))
            continue;
        expected[i] = trees_expected(array);
        on_host[i] = on_gpu[i] = work_item_whole(array, "weight", NULL);
    }
    for (enum engine_device device = ENGINE_AUTO; device <= ENGINE_CUDA; device++) {
        struct engine engine;
        for (size_t i = 0; i < FILLS; i++) {
            on_host[i].out = trees_allocate(array_bytes(on_host[i].array));
            memory[i] = device_memory_new(0, array_bytes(on_gpu[i].array), 0);
            on_gpu[i].out = memory[i].start;
        }
        CHECK_DONE(engine_start(&engine, &(struct engine_settings){ 4, device, 0, 192 << 10 }, &error),
                   &error);
        CHECK_DONE(engine_fill(&engine, on_host, FILLS, FILL_HOST, &error), &error);
        CHECK_DONE(engine_fill(&engine, on_gpu, FILLS, 0, &error), &error);
        for (size_t i = 0; i < FILLS; i++) {
            CHECK(memcmp(on_host[i].out, expected[i], memory[i].size) == 0);
            CHECK(device_memory_equals(&memory[i], expected[i]));
            device_memory_free(&memory[i]);
        }
        engine_stop(&engine);
    }
    trees_clear();
}

static void memory_that_is_not_the_gpus_is_refused(void)
{
    struct device_memory memory = device_memory_new(0, 16, 1);
    void *wrong[] = { trees_allocate(16), memory.start };
    for (size_t i = 0; i < COUNT_OF(wrong); i++) {
        struct work_item item = { trees_leaf(DTYPE_F32, SHAPE(4), false), 0, 4, wrong[i], "weight" };
        CHECK(!gpu_prepare_writes(gpus[0], &item, 1, &error) && error.kind == ERROR_USAGE);
        check_whole(gpus[0], item.array);
    }
    device_memory_free(&memory);
    trees_clear();
}

int main(int argc, char **argv)
{
    CHECK(argc == 2 && (rounds = strtoul(argv[1], NULL, 10)));
    static const uint64_t sizes[] = { 64 << 10, (300 << 10) + 1, 32 << 20 };
    for (size_t i = 0; i < COUNT_OF(gpus); i++)
        CHECK_DONE(gpus[i] = gpu_open(&(struct gpu_settings){ 0, 1, sizes[i] }, &error), &error);
    RUN(random_trees_give_the_cpus_bytes);
    RUN(every_bit_pattern_gives_the_cpus_bytes);
    RUN(folds_of_rank_128_give_the_cpus_bytes);
    RUN(a_mean_of_more_terms_than_fit_gives_the_cpus_bytes);
    RUN(an_overflow_of_fp16_is_the_cpus_error);
    RUN(tile_sums_are_the_cpus);
    RUN(a_survey_finds_one_wrong_value);
    RUN(threads_fill_the_host_and_the_gpu_under_every_setting);
    RUN(memory_that_is_not_the_gpus_is_refused);
    for (size_t i = 0; i < COUNT_OF(gpus); i++)
        gpu_close(gpus[i]);
    return 0;
}
