/* Reads the header of a safetensors file. */
#pragma once

#include "container/blob.h"

enum { SAFETENSORS_MAX_HEADER_BYTES = 100000000 };

struct safetensors_entry {
    const char *name;
    struct stored_tensor tensor;
    bool is_slice;       /* DCP wrote it, as a box of a larger tensor */
    struct shape corner; /* of that box */
};

struct safetensors {
    VECTOR(struct safetensors_entry) entries;
    struct map by_name;
};

/* The safetensors data runs from byte `start` to the end of the file. */
bool safetensors_open(struct safetensors *opened, const struct file *file, uint64_t start,
                      struct arena *arena, struct error *error);
/* For a file that holds safetensors data alone. */
bool safetensors_open_path(struct safetensors *opened, struct file_set *files, const char *path,
                           struct arena *arena, struct error *error);
