/* How two runs of elements differ. The same runs give the same sums on every machine. */
#pragma once

#include "engine/tile_sums.h"

/* Zero-initialise to start. The sums leave out the places where either value is NaN or infinite. */
struct change {
    uint64_t changed;    /* values; two NaNs are equal, and so are the two zeros */
    uint64_t not_finite; /* those of them that are NaN or infinite on either side */
    double largest, squares, first_squares;
};

struct operand {
    enum dtype dtype;
    const void *bytes;
};

/* The two types must have the same elements_parts. */
void change_measure(struct change *change, struct operand first, struct operand second, size_t count);
/* False, with nothing added, if the tile needs more range than fp32 has. */
bool change_add_tile(struct change *change, const struct tile_sums *lanes);
void change_add(struct change *total, const struct change *part);
/* The norm of the difference over the norm of the first. Infinite if that says too little. */
double change_relative(const struct change *change);
