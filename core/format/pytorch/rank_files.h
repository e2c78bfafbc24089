/* One torch.save per rank: verl, FSDP1's LOCAL_STATE_DICT, and scripts that save their own shards. */
#pragma once

#include "format/format.h"

/* Loads the file `name` with those whose names differ from it only in numbers. */
bool rank_files_load(struct loader *loader, const struct folder *folder, const char *name);

/* A tensor that every rank saved as a plain one: a buffer, or each rank's part of a parameter. */
struct plain_tensor {
    array_list parts; /* by rank in the sharding group */
    bool is_view_of_flat;
};

/* Replaces each `_flat_param` in the catalog with the parameters that it holds. `plain` maps names to
 * struct plain_tensor. */
bool flat_params_expand(struct loader *loader, const struct folder *folder, const struct map *plain);
