/* Blobs that are plain ranges of open files, so that the engine links without the containers' libraries. */
#include "container/blob.h"

#include "io/advice.h"

#include <unistd.h>

bool blob_read(struct blob *blob, uint64_t offset, size_t size, void *out, struct error *error)
{
    if (offset > blob->size || size > blob->size - offset)
        return error_set(error, ERROR_CORRUPT, "a read reaches past its blob");
    return pread(blob->file->descriptor, out, size, (off_t)(blob->offset + offset)) == (ssize_t)size ||
           error_set(error, ERROR_INCOMPLETE, "a source is cut short");
}

bool storage_is_slow(void)
{
    return false;
}

void file_prefetch(const struct file *file, uint64_t offset, uint64_t size)
{
    (void)file;
    (void)offset;
    (void)size;
}
