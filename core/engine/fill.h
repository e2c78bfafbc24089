/* Many work items into the caller's memory, on all of the engine's threads. */
#pragma once

#include "engine/engine.h"

enum { FILL_HOST = -1 };

/* Each `out` is in the host's memory for FILL_HOST, and otherwise in that of the GPU with this index.
 * A GPU's memory is written only after all the work that the process has started on that GPU, and is complete
 * on return. With no items, it tells whether the GPU can be used. */
bool engine_fill(const struct engine *engine, const struct work_item *items, size_t count, int place,
                 struct error *error);
