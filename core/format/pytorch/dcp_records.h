/* DCP's metadata has three small objects for every chunk, and as values they take six times the file's size.
 * So they are skimmed off into plain records while the file is read, and the rest is parsed as any pickle. */
#pragma once

#include "container/value.h"
#include "io/file.h"

/* A ChunkStorageMetadata. Equal shapes are one pointer. */
struct chunk_record {
    const struct shape *corner, *sizes;
};

/* A MetadataIndex with its _StorageInfo. */
struct place_record {
    const char *key, *file_name;
    const struct shape *corner; /* NULL for a pickled value */
    uint64_t offset, length;
};

/* Records that followed one another: one of the lists is empty. In the parsed metadata the run's number takes
 * their place, in a list of chunks or as a key of storage_data. */
struct record_run {
    VECTOR(struct chunk_record) chunks;
    VECTOR(struct place_record) places;
};

struct shape_pool {
    struct arena *arena;
    struct map by_dimensions;
};

const struct shape *shape_pool_add(struct shape_pool *pool, const struct shape *shape, struct error *error);

struct dcp_records {
    const struct value *root; /* which still has every object that is unusual or referred to twice */
    VECTOR(struct record_run) runs;
    uint64_t file_size;
};

bool dcp_records_read(struct dcp_records *records, const struct file *file, struct shape_pool *shapes,
                      struct arena *arena, struct error *error);
/* The run that a value stands for, or NULL. */
const struct record_run *dcp_records_run(const struct dcp_records *records, const struct value *value);
