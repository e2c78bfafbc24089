/* The limits that the manual states. Past one, a checkpoint is refused at once. */
#pragma once

enum {
    MAX_RANKS = 65536,
    MAX_TENSORS = 4000000,
    MAX_PIECES = 64000000,
    MAX_PICKLE_NESTING = 1000,
    MAX_DIMENSIONS = 8,
};
