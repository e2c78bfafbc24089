/* A CRC-32 that is put together from parts, which may come in any order. */
#pragma once

#include "base/error.h"

struct crc_run {
    uint64_t start, end;
    uint32_t crc;
};

/* In order, with a gap between each two. Zero-initialise to start, and free `items`. */
struct crc_runs {
    struct crc_run *items;
    size_t count, capacity;
};

/* Leaves out a run that overlaps another, or that would make more than `most` or than memory holds. */
void crc_runs_add(struct crc_runs *runs, struct crc_run run, size_t most);
/* Gives the first range between `start` and `end` that no run covers. False if there is none. */
bool crc_runs_find_gap(const struct crc_runs *runs, uint64_t start, uint64_t end, struct crc_run *gap);

/* Finds the byte in which one flipped bit would change the CRC of `size` bytes by `difference`. False if
 * there is none, or if the bytes are so many that there would be several. */
bool crc_find_flipped_bit(uint32_t difference, uint64_t size, uint64_t *offset);
