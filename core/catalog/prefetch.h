/* Asks the storage for the sources of elements that will be wanted soon. A tensor's pieces lie all over many
 * files, so the kernel's own read-ahead cannot follow a reader of the merged model. */
#pragma once

#include "catalog/array.h"

struct file_range {
    const struct file *file;
    uint64_t start, end;
};

/* Zero-initialise to start. It is only advice, so nothing here fails or waits for data. */
struct prefetch {
    bool wants_only_headers; /* what locates each storage, and states its checksum */
    struct arena arena;
    VECTOR(struct file_range) ranges;
};

/* Does nothing while the sources seem to be cached. */
void prefetch_add(struct prefetch *prefetch, const struct array *array, uint64_t first, uint64_t count);
/* Returns false once the list is full. */
bool prefetch_add_range(struct prefetch *prefetch, const struct file *file, uint64_t start, uint64_t end);
/* Joins the pieces that lie side by side in a file, asks for them, and frees the list. For CLEANUP. */
void prefetch_send(struct prefetch *prefetch);
