/* A folder of torch.distributed.checkpoint, for the readers that are built on it. */
#pragma once

#include "container/value.h"
#include "format/format.h"

struct dcp_file {
    const char *name;
    uint64_t least_size;
    const struct file *file; /* NULL until it is needed */
};

struct dcp_place {
    const struct value *corner, *storage; /* a chunk's offsets, and its _StorageInfo */
    struct dcp_file *file;
};

struct dcp_entry {
    const char *key;
    const struct value *path; /* the keys that were joined to make `key`, or NULL */
    bool is_tensor;           /* or else a pickled value */
    const char *dtype_name;
    struct shape shape;
    VECTOR(const struct value *) chunks; /* ChunkStorageMetadata */
    VECTOR(struct dcp_place) places;
};

struct dcp {
    struct loader *loader;
    const struct folder *folder;
    struct arena scratch; /* holds all that follows */
    const struct value *metadata;
    VECTOR(struct dcp_entry *) entries;
    struct map by_key;
    VECTOR(struct dcp_file *) files;
    struct map files_by_name;
    struct map safetensors; /* from a data file's name to its header */
    array_list to_check;    /* the items that dcp_check_items opens */
    struct map seen;        /* the files and the ways of cutting that those stand for */
    uint64_t ranks, pieces;
    bool is_per_rank, has_checked_files;
};

bool dcp_probe(const struct folder *folder);

/* Reads the metadata. Call dcp_close whether or not it succeeds. */
bool dcp_open(struct dcp *dcp, struct loader *loader, const struct folder *folder);
void dcp_close(struct dcp *dcp);

/* The state as it was nested before saving. A tensor is a VALUE_STAND_IN for its entry. Of the pickled
 * values only an optimizer's groups and the step are read; each other is a VALUE_BYTES. */
const struct value *dcp_nest(struct dcp *dcp);

/* Fails unless every data file is there and long enough. Call it before dcp_array. */
bool dcp_check_files(struct dcp *dcp);
/* The array outlives the `dcp`. */
const struct array *dcp_array(struct dcp *dcp, struct dcp_entry *entry);
/* Call after the last dcp_array: opens now the items that are most likely to disagree with the metadata. */
bool dcp_check_items(struct dcp *dcp);
const struct value *dcp_value(struct dcp *dcp, const struct dcp_entry *entry);

/* The optimizer that accelerate saves in a folder of its own, under `parent`. Leaves `*optimizer` NULL if
 * there is none; one that is damaged is only noted, since the weights do not depend on it. */
bool dcp_open_optimizer(struct dcp *dcp, struct loader *loader, const struct folder *parent,
                        const char *relative, const struct value **optimizer);
/* Records the groups of an optimizer that `dcp` holds, and its state if the loader wants that. */
bool dcp_read_optimizer(struct dcp *dcp, struct loader *loader, const struct value *optimizer);
