#pragma once

#include <stddef.h>
#include <stdint.h>

/* Which of `count` consecutive ranges, given by their ends, holds `position`. One of them must. */
static inline size_t find_end_after(const uint64_t *ends, size_t count, uint64_t position)
{
    size_t low = 0, high = count - 1;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (ends[middle] <= position)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}
