/* A concatenation is rows, each made of one run from every part. Joined along dimension 0, it is one row. */
#include "engine/cpu.h"

#include <string.h>

/* From this size on, a read per run costs less than a second copy. */
enum { DIRECT_RUN_BYTES = 16 << 10 };

static uint64_t part_start(const struct array *array, size_t part)
{
    return part ? array->concat.ends[part - 1] : 0;
}

static size_t find_part(const struct array *array, uint64_t column)
{
    size_t low = 0, high = array->concat.count - 1;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (array->concat.ends[middle] <= column)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static bool read_within_row(const struct array *array, uint64_t row, uint64_t column, uint64_t count,
                            void *out, struct error *error)
{
    for (size_t part = find_part(array, column); count; part++) {
        uint64_t start = part_start(array, part), end = array->concat.ends[part],
                 step = min_u64(count, end - column);
        if (!cpu_read(array->concat.parts[part], row * (end - start) + column - start, step, out, error))
            return false;
        out = cpu_advance(out, step * dtype_size(array->dtype));
        column += step;
        count -= step;
    }
    return true;
}

/* A part's runs in consecutive rows are consecutive in the part, so one read fetches many. */
HOLDS_BLOCK static bool scatter_part(const struct array *part, uint64_t width, uint64_t row, uint64_t rows,
                                     char *out, size_t row_bytes, struct error *error)
{
    CPU_BLOCK(block);
    size_t run_bytes = width * dtype_size(part->dtype);
    bool is_direct = run_bytes >= DIRECT_RUN_BYTES;
    for (uint64_t done = 0, step; done < rows; done += step) {
        step = is_direct ? 1 : min_u64(rows - done, sizeof block / run_bytes);
        if (!cpu_read(part, (row + done) * width, step * width, is_direct ? out + done * row_bytes : block,
                      error))
            return false;
        for (uint64_t i = 0; !is_direct && i < step; i++)
            memcpy(out + (done + i) * row_bytes, block + i * run_bytes, run_bytes);
    }
    return true;
}

static bool read_rows(const struct array *array, uint64_t row, uint64_t rows, char *out, struct error *error)
{
    size_t size = dtype_size(array->dtype), row_bytes = array->concat.ends[array->concat.count - 1] * size;
    for (size_t i = 0; i < array->concat.count; i++) {
        const struct array *part = array->concat.parts[i];
        uint64_t start = part_start(array, i), width = array->concat.ends[i] - start;
        if (width && !(out ? scatter_part(part, width, row, rows, out + start * size, row_bytes, error)
                           : cpu_read(part, row * width, rows * width, NULL, error)))
            return false;
    }
    return true;
}

bool cpu_read_concat(const struct array *array, uint64_t first, uint64_t count, void *out,
                     struct error *error)
{
    uint64_t width = array->concat.ends[array->concat.count - 1];
    while (count) {
        uint64_t row = first / width, column = first % width, rows = column ? 0 : count / width;
        uint64_t step = rows > 1 ? rows * width : min_u64(count, width - column);
        if (!(rows > 1 ? read_rows(array, row, rows, out, error)
                       : read_within_row(array, row, column, step, out, error)))
            return false;
        out = cpu_advance(out, step * dtype_size(array->dtype));
        first += step;
        count -= step;
    }
    return true;
}
