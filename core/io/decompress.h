/* Positioned reads inside zstd frames, which can only be decoded from their start. */
#pragma once

#include "io/file.h"

/* No frame unpacks to more than this many times its size. */
enum { ZSTD_MOST_RATIO = 1 << 15 };

struct zstd_frame {
    const struct file *file;
    uint64_t offset, size; /* of the compressed bytes */
};

/* Reads up to `*size` decoded bytes from `offset`, and leaves in `*size` how many there were. A few
 * decoders stay where they stopped, so that reading a frame in order decodes it once. */
bool zstd_read(const struct zstd_frame *frame, uint64_t offset, size_t *size, void *out, struct error *error);

void zstd_pool_destroy(struct zstd_pool *pool);
