/* The CUDA back end. It reads the sources on the calling thread, and has finished when a call returns.
 *
 * The functions that take no error return false where the CPU must do the work instead: the device has
 * failed, a source cannot be read, or there is a value to report. The CPU then finds the same, and says it.
 */
#pragma once

#include "engine/tile_sums.h"
#include "engine/work_item.h"
#include "gpu/pool.h"

/* Each `out` is in the host's memory. */
bool gpu_read(struct gpu *gpu, const struct work_item *items, size_t count);

/* Checks that each `out` is in the GPU's memory, and waits for all that the process has started there. */
bool gpu_prepare_writes(struct gpu *gpu, const struct work_item *items, size_t count, struct error *error);
/* Each `out` has passed gpu_prepare_writes. `device` is the one that computes. */
bool gpu_write(struct gpu *gpu, const struct work_item *items, size_t count, enum engine_device device,
               struct error *error);

/* Of `count` tiles of two arrays, from the element `first` on. */
bool gpu_sum_tiles(struct gpu *gpu, const struct array *const arrays[2], uint64_t first, uint64_t count,
                   struct tile_sums *out);

struct gpu_survey {
    const struct array *values;
    bool must_be_finite;
    const struct array *const *copies; /* each must be the values, cast */
    size_t copy_count;
};

/* Whether all of that is so for a run of the elements. */
bool gpu_confirm(struct gpu *gpu, const struct gpu_survey *survey, uint64_t first, uint64_t count);
