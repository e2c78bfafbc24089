/* Numbers that are the same on every run and machine. */
#pragma once

#include <stdint.h>

static inline uint64_t random_below(uint64_t limit)
{
    static uint64_t state = 1;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (state >> 32) % limit;
}
