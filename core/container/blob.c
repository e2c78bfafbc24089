#include "container/blob.h"

#include "container/zip.h"

static bool find_data(struct blob *blob, uint64_t *start, struct error *error)
{
    uint32_t header_size = blob->header_size;
    if (blob->kind == BLOB_ZIP_MEMBER && !header_size) {
        if (!zip_header_size(blob->file, blob->offset, &header_size, error))
            return false;
        blob->header_size = header_size;
    }
    *start = blob->offset + header_size;
    return true;
}

bool blob_read(struct blob *blob, uint64_t offset, size_t size, void *out, struct error *error)
{
    uint64_t start;
    if (offset > blob->size || size > blob->size - offset)
        return error_set(error, ERROR_CORRUPT, "%s: a tensor reaches past its storage", blob->file->path);
    if (!find_data(blob, &start, error))
        return false;
    if (blob->kind != BLOB_COMPRESSED)
        return file_read(blob->file, start + offset, size, out, error);
    size_t got = size;
    return zstd_read(blob->frame, start + offset, &got, out, error) &&
           (got == size ||
            error_set(error, ERROR_CORRUPT, "%s: the compressed item at byte %" PRIu64 " ends early",
                      blob->file->path, blob->frame->offset));
}

void blob_prefetch(struct blob *blob, uint64_t offset, uint64_t size)
{
    /* Where a member's header is still unread, missing by its size is harmless and saves a wait. */
    if (blob->kind != BLOB_COMPRESSED)
        file_prefetch(blob->file, blob->offset + blob->header_size + offset, size);
}

bool stored_tensor_check(const struct stored_tensor *tensor, struct error *error)
{
    uint64_t available = tensor->blob.size / dtype_size(tensor->dtype);
    return shape_view_fits(&tensor->shape, &tensor->strides, tensor->offset, available) ||
           error_set(error, ERROR_CORRUPT, "its shape %s does not fit in its storage of %" PRIu64 " elements",
                     shape_text(&tensor->shape).text, available);
}

bool blob_same(const struct blob *blob, const struct blob *other)
{
    return blob->file == other->file && blob->offset == other->offset && blob->size == other->size &&
           blob->frame == other->frame;
}
