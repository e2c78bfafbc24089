/* The mp_rank_* folders of a Megatron checkpoint: which there must be, and whether each holds its own rank.
 */
#pragma once

#include "format/megatron/settings.h"

struct rank_file {
    const char *path;
    uint64_t suffixes[2]; /* the folder's numbers after the first */
    unsigned suffix_count;
    uint64_t tensor_rank, pipeline_rank, expert_rank;
    int64_t writer;              /* the global rank that its arguments state, or -1 */
    const struct array *witness; /* a tensor that no two files share, or NULL */
};

struct rank_grid {
    struct loader *loader;
    const struct folder *folder;
    VECTOR(struct rank_file) files;
    text_list paths;
    uint64_t tensor_ranks, pipeline_ranks, expert_ranks, expert_tensor_ranks;
};

bool rank_grid_probe(const struct folder *folder);
bool rank_grid_list(struct rank_grid *grid, struct loader *loader, const struct folder *folder);
/* Only the settings tell what a folder's numbers mean. Fails if a rank is missing. */
bool rank_grid_place(struct rank_grid *grid, const struct settings *settings);
/* Call once `writer` and `witness` are set. Fails if a file lies in another's folder. */
bool rank_grid_check_writers(const struct rank_grid *grid, const struct settings *settings);
