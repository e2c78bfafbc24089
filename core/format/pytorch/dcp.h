/* A folder of torch.distributed.checkpoint, for the readers that are built on it. */
#pragma once

#include "format/format.h"
#include "format/pytorch/dcp_records.h"

struct dcp_place {
    struct dcp_file *file; /* NULL if the metadata gives none */
    uint64_t offset, length;
    const char *transform; /* the stream extension that it is stored through, or NULL */
};

struct dcp_chunk {
    const struct shape *corner, *sizes;
    struct dcp_place place;
};

struct dcp_file {
    const char *name;
    uint64_t least_size;
    const struct file *file; /* NULL until it is needed */
    /* The last of its chunks that are in use, and that chunk's tensor. It vouches for the file. */
    const struct dcp_chunk *witness;
    const struct dcp_entry *witness_entry;
};

struct dcp_entry {
    const char *key;
    const struct value *path; /* the keys that were joined to make `key`, or NULL */
    bool is_tensor;           /* or else a pickled value */
    const char *dtype_name;
    struct shape shape;
    VECTOR(struct dcp_chunk) chunks; /* without the empty ones; in the loader's arena */
    size_t first_own, next; /* the chunks of the metadata file at hand, and the one to be placed next */
    struct dcp_place place; /* of a pickled value */
};

struct dcp {
    struct loader *loader;
    const struct folder *folder;
    struct shape_pool shapes;
    struct arena scratch;        /* holds all that follows */
    VECTOR(struct arena) parsed; /* the metadata files that entries point into */
    const struct value *metadata;
    VECTOR(struct dcp_entry *) entries;
    struct map by_key;
    VECTOR(struct dcp_file *) files;
    struct map files_by_name;
    VECTOR(struct dcp_place) places; /* all, but only if the loader keeps evidence */
    struct map safetensors;          /* from a data file's name to its header */
    array_list to_check;             /* the items that dcp_check_items opens besides the witnesses */
    struct map cuts;                 /* from a way of cutting to the first array that is cut so */
    size_t value_bytes;              /* what dcp_value has taken of `scratch` */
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
const struct array *dcp_array(struct dcp *dcp, const struct dcp_entry *entry);
/* One chunk, to be found on first use. */
const struct array *dcp_chunk_array(const struct dcp_chunk *chunk, enum dtype dtype, struct arena *arena,
                                    struct error *error);
const struct value *dcp_value(struct dcp *dcp, const struct dcp_entry *entry);
/* On slow storage, asks at once for the values that dcp_value will read one by one. */
void dcp_prefetch_values(struct dcp *dcp, bool (*is_wanted)(const struct dcp *, const struct dcp_entry *));

/* Call after the last dcp_array: opens now the items that are most likely to disagree with the metadata. */
bool dcp_check_items(struct dcp *dcp, bool are_weights);
/* Fails if the optimizer's counts show that some data files are from another step. Call after
 * dcp_check_files. */
bool dcp_check_steps(struct dcp *dcp);

/* The optimizer that accelerate saves in a folder of its own, under `parent`. Leaves `*optimizer` NULL if
 * there is none; one that is damaged is only noted, since the weights do not depend on it. */
bool dcp_open_optimizer(struct dcp *dcp, struct loader *loader, const struct folder *parent,
                        const char *relative, const struct value **optimizer);
/* Records the groups of an optimizer that `dcp` holds, and its state if the loader wants that. */
bool dcp_read_optimizer(struct dcp *dcp, struct loader *loader, const struct value *optimizer);
