/* A run of bytes in a source file, and a tensor that lies in one. */
#pragma once

#include "base/dtype.h"
#include "base/shape.h"
#include "io/decompress.h"

enum blob_kind {
    BLOB_PLAIN,
    BLOB_ZIP_MEMBER, /* `offset` is its local header's; finding the data costs a read, so that waits */
    BLOB_COMPRESSED, /* `offset` counts the decoded bytes of `frame` */
};

struct blob {
    enum blob_kind kind;
    /* Of the zip member whose header is at `offset`. A BLOB_ZIP_MEMBER has 0 until it is known. The other
     * kinds have one only inside one of DCP's items. */
    _Atomic uint32_t header_size;
    const struct file *file;
    uint64_t offset, size;
    const struct zstd_frame *frame;
};

/* Where a byte lies. With a frame, `offset` counts its decoded bytes. */
struct blob_place {
    const struct file *file;
    const struct zstd_frame *frame;
    uint64_t offset;
};

struct blob_watcher {
    void (*see)(void *context, const struct blob_place *place, const void *bytes, size_t size);
    void *context;
};

/* Shows the watcher what this thread reads from now on, so that checksums need no reads of their own. NULL
 * ends that. */
void blob_watch(const struct blob_watcher *watcher);

bool blob_place_read(const struct blob_place *place, size_t size, void *out, struct error *error);
bool blob_locate(struct blob *blob, uint64_t offset, struct blob_place *place, struct error *error);
bool blob_read(struct blob *blob, uint64_t offset, size_t size, void *out, struct error *error);

/* A strided view of a blob, already checked to lie inside it. */
struct stored_tensor {
    struct blob blob;
    enum dtype dtype;
    struct shape shape, strides;
    uint64_t offset;       /* in elements */
    uint64_t flipped_bits; /* of each element, where torch saved a negated or conjugated view */
};

bool stored_tensor_check(const struct stored_tensor *tensor, struct error *error);
bool blob_same(const struct blob *blob, const struct blob *other);
