/* Lays tensors out as safetensors files. */
#pragma once

#include "catalog/catalog.h"
#include "view/tree.h"

/* Adds STEM.safetensors, or shards of at most `max_shard_bytes` of data and their index. Returns the name
 * of the file that a loader opens first. */
const char *weights_add(struct node *folder, const char *stem, struct tensor *const *tensors, size_t count,
                        uint64_t max_shard_bytes, struct arena *arena, struct error *error);

/* Adds param_groups/, if the catalog has groups. */
bool param_groups_add(struct node *root, const struct catalog *catalog, uint64_t max_shard_bytes,
                      struct error *error);
