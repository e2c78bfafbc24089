/* A fold gives the bytes of its definition, however its reads are cut and whichever threads make them. */
#include "base/parallel.h"
#include "engine/cpu.h"

#include "seeded.h"
#include "unit.h"

#include <math.h>

enum { READS = 48, THREADS = 4 };

struct trial {
    uint64_t rows, columns, rank;
    bool is_transposed, is_dora;
    enum dtype base_dtype, dtype;
};

struct reading {
    const struct array *array;
    const char *expected;
    uint64_t firsts[READS], counts[READS];
};

static const struct array *random_matrix(uint64_t rows, uint64_t columns)
{
    float *values = arena_array(&arena, rows * columns, sizeof *values, &error);
    assert_made(values);
    for (uint64_t i = 0; values && i < rows * columns; i++)
        values[i] = (float)random_below(1 << 24) / (1 << 23) - 1;
    struct array array = { .kind = ARRAY_MEMORY,
                           .dtype = DTYPE_F32,
                           .count = rows * columns,
                           .shape = *SHAPE(rows, columns),
                           .memory = values };
    return arena_copy(&arena, &array, sizeof array, &error);
}

static void *read_whole(const struct array *array, enum dtype dtype)
{
    void *out = arena_array(&arena, array->count, dtype_size(dtype), &error);
    assert_made(cpu_read(array_cast(array, dtype, &arena, &error), 0, array->count, out, &error));
    return out;
}

static const char *define(const struct trial *trial, const struct array *base,
                          const struct low_rank_update *update)
{
    float *values = read_whole(base, DTYPE_F32);
    const float *down = update->down->memory, *up = update->up->memory;
    double *squares = arena_array(&arena, update->up->count, sizeof *squares, &error);
    for (uint64_t i = 0; i < base->count; i++) {
        uint64_t row = i / trial->columns, column = i % trial->columns;
        uint64_t output = trial->is_transposed ? column : row, input = trial->is_transposed ? row : column;
        float sum = 0;
        for (uint64_t k = 0; k < trial->rank; k++)
            sum = fmaf(up[output * trial->rank + k], down[k * update->down->shape.dims[1] + input], sum);
        values[i] = fmaf(update->scale, sum, values[i]);
        squares[output] += (double)values[i] * values[i];
    }
    for (uint64_t i = 0; update->magnitudes && i < base->count; i++) {
        uint64_t output = trial->is_transposed ? i % trial->columns : i / trial->columns;
        values[i] *= ((const float *)update->magnitudes->memory)[output] / (float)sqrt(squares[output]);
    }
    char *expected = arena_array(&arena, base->count, dtype_size(trial->dtype), &error);
    assert_made(cpu_convert(expected, trial->dtype, values, DTYPE_F32, base->count, &error));
    return expected;
}

static bool read_one(void *context, size_t index, struct error *own_error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    const struct reading *reading = context;
    size_t size = dtype_size(reading->array->dtype), bytes = reading->counts[index] * size;
    char *out = arena_array(&scratch, bytes + 2, 1, own_error);
    return out &&
           cpu_read(reading->array, reading->firsts[index], reading->counts[index], out + 1, own_error) &&
           ((!out[0] && !out[bytes + 1] &&
             memcmp(out + 1, reading->expected + reading->firsts[index] * size, bytes) == 0) ||
            error_set(own_error, ERROR_CORRUPT, "read %zu differs", index));
}

static void check(const struct trial *trial)
{
    uint64_t inputs = trial->is_transposed ? trial->rows : trial->columns;
    uint64_t outputs = trial->is_transposed ? trial->columns : trial->rows, count = inputs * outputs;
    const struct array *base =
        array_cast(random_matrix(trial->rows, trial->columns), trial->base_dtype, &arena, &error);
    struct low_rank_update update = { random_matrix(trial->rank, inputs), random_matrix(outputs, trial->rank),
                                      trial->is_dora ? random_matrix(1, outputs) : NULL, 0.3F,
                                      trial->is_transposed };
    struct reading reading = { .array = array_cast(array_fold(base, &update, &arena, &error), trial->dtype,
                                                   &arena, &error),
                               .expected = define(trial, base, &update) };
    assert_made(reading.array);
    for (size_t i = 0; i < READS - 1; i++) {
        reading.firsts[i] = random_below(count);
        reading.counts[i] = 1 + random_below(min_u64(count - reading.firsts[i], UINT64_C(1) << i % 18));
    }
    reading.counts[READS - 1] = count;
    assert_made(parallel_run(READS, THREADS, read_one, &reading, &error));
    arena_destroy(&arena);
}

TEST(small_shapes_in_every_type)
{
    static const enum dtype floats[] = { DTYPE_F32, DTYPE_BF16, DTYPE_F16 };
    for (unsigned i = 0; i < 4 * 9 * 2; i++)
        check(&(struct trial){ 1 + random_below(110), 1 + random_below(140), 1 + random_below(9), i & 1,
                               i & 2, floats[i / 4 % 3], floats[i / 12 % 3] });
}

TEST(several_bands_and_panels)
{
    for (unsigned i = 0; i < 4; i++) {
        check(&(struct trial){ 263, 2101, 3, i & 1, i & 2, DTYPE_BF16, i % 3 ? DTYPE_BF16 : DTYPE_F32 });
        check(&(struct trial){ 101, 131, 2900, i & 1, i & 2, DTYPE_F32, DTYPE_F32 });
    }
}

TEST(factors_that_do_not_fit)
{
    const struct array *base = random_matrix(4, 6), *down = random_matrix(2, 6), *up = random_matrix(4, 2);
    const struct low_rank_update updates[] = { { down, up, NULL, 1, true },
                                               { down, random_matrix(4, 3), NULL, 1, false },
                                               { random_matrix(0, 6), random_matrix(4, 0), NULL, 1, false },
                                               { random_matrix(9000, 6), random_matrix(4, 9000), NULL, 1,
                                                 false } };
    for (size_t i = 0; i < COUNT_OF(updates); i++)
        assert_refused(array_fold(base, &updates[i], &arena, &error), ERROR_UNSUPPORTED);
    assert_refused(array_fold(base, &(struct low_rank_update){ down, up, down, 1, false }, &arena, &error),
                   ERROR_CORRUPT);
}

int main(void)
{
    const struct CMUnitTest tests[] = { cmocka_unit_test(small_shapes_in_every_type),
                                        cmocka_unit_test(several_bands_and_panels),
                                        cmocka_unit_test(factors_that_do_not_fit) };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
