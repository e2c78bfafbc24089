/* Whole arrays into the caller's memory, on all of the engine's threads. */
#pragma once

#include "engine/engine.h"

enum { FILL_HOST = -1 };

struct fill {
    const struct array *array;
    const char *name; /* for messages */
    void *out;        /* of array_bytes(array) */
};

/* Each `out` is in the host's memory for FILL_HOST, and otherwise in that of the GPU with this index.
 * A GPU's memory is written only after all the work that the process has started on that GPU, and is complete
 * on return. With no fills, it tells whether the GPU can be used. */
bool engine_fill(const struct engine *engine, const struct fill *fills, size_t count, int place,
                 struct error *error);
