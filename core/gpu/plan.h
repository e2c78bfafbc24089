/* Turns a run of an array into a batch's loads and operations. */
#pragma once

#include "gpu/batch.h"

/* The elements go to `out`, or with 0 to wherever suits. `count` is not 0. */
typedef struct gpu_value planner(struct batch *batch, const struct array *array, uint64_t first,
                                 uint64_t count, gpu_address out);

planner plan_array;
/* Leaves all the work to the CPU, and only uploads the result. */
planner plan_upload;
/* The same where the work is only to join pieces and narrow them, and otherwise plan_array. The CPU does that
 * as it reads, and half as many bytes cross the bus. */
planner plan_for_speed;
