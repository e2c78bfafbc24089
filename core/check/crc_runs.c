#include "check/crc_runs.h"

#include "base/shape.h"

#include <stdlib.h>
#include <string.h>
#include <zlib.h>

enum { PERIOD_BYTES = 1 << 29 };

#define POLYNOMIAL UINT32_C(0xEDB88320)

static void extend(struct crc_run *run, const struct crc_run *next)
{
    run->crc = (uint32_t)crc32_combine(run->crc, next->crc, (z_off_t)(next->end - next->start));
    run->end = next->end;
}

static void insert(struct crc_runs *runs, size_t index, struct crc_run run)
{
    if (!runs->items || runs->count == runs->capacity) {
        size_t capacity = 2 * runs->capacity + 1;
        struct crc_run *items = realloc(runs->items, capacity * sizeof *items);
        if (!items)
            return;
        *runs = (struct crc_runs){ items, runs->count, capacity };
    }
    memmove(runs->items + index + 1, runs->items + index, (runs->count++ - index) * sizeof run);
    runs->items[index] = run;
}

static size_t count_starting_before(const struct crc_runs *runs, uint64_t offset)
{
    size_t low = 0, high = runs->count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (runs->items[middle].start < offset)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

bool crc_runs_find_gap(const struct crc_runs *runs, uint64_t start, uint64_t end, struct crc_run *gap)
{
    size_t next = count_starting_before(runs, start + 1);
    *gap = (struct crc_run){ .start = next ? max_u64(start, runs->items[next - 1].end) : start,
                             .end = next < runs->count ? min_u64(end, runs->items[next].start) : end };
    return gap->start < gap->end;
}

void crc_runs_add(struct crc_runs *runs, struct crc_run run, size_t most)
{
    size_t index = count_starting_before(runs, run.end);
    struct crc_run *before = index ? &runs->items[index - 1] : NULL;
    struct crc_run *after = index < runs->count ? &runs->items[index] : NULL;
    if (before && before->end > run.start)
        return;
    bool joins_before = before && before->end == run.start, joins_after = after && after->start == run.end;
    if (joins_after)
        extend(&run, after);
    if (joins_before)
        extend(before, &run);
    if (joins_before && joins_after)
        memmove(after, after + 1, (--runs->count - index) * sizeof run);
    else if (joins_after)
        *after = run;
    else if (!joins_before && runs->count < most)
        insert(runs, index, run);
}

/* A CRC is linear, so the difference is the CRC of the error alone. Running its register backwards from the
 * end comes to a single bit at the place of the error. */
bool crc_find_flipped_bit(uint32_t difference, uint64_t size, uint64_t *offset)
{
    uint32_t earlier[256];
    for (uint32_t top = 0; top < COUNT_OF(earlier); top++) {
        earlier[top] = top << 24;
        for (int bit = 0; bit < 8; bit++)
            earlier[top] = earlier[top] >> 31 ? (earlier[top] ^ POLYNOMIAL) << 1 | 1 : earlier[top] << 1;
    }
    for (*offset = size < PERIOD_BYTES ? size : 0; (*offset)-- > 0;) {
        difference = difference << 8 ^ earlier[difference >> 24];
        if (difference < 256 && __builtin_popcount(difference) == 1)
            return true;
    }
    return false;
}
