#include "container/blob.h"

#include "container/zip.h"

static _Thread_local const struct blob_watcher *current_watcher;

void blob_watch(const struct blob_watcher *watcher)
{
    current_watcher = watcher;
}

bool blob_locate(struct blob *blob, uint64_t offset, struct blob_place *place, struct error *error)
{
    uint32_t header_size = blob->header_size;
    if (blob->kind == BLOB_ZIP_MEMBER && !header_size) {
        struct blob archive = { .file = blob->file, .size = blob->file->size };
        if (!zip_header_size(&archive, blob->offset, &header_size, error))
            return false;
        blob->header_size = header_size;
    }
    *place = (struct blob_place){ blob->file, blob->frame, blob->offset + header_size + offset };
    return true;
}

bool blob_place_read(const struct blob_place *place, size_t size, void *out, struct error *error)
{
    if (!place->frame)
        return file_read(place->file, place->offset, size, out, error);
    size_t got = size;
    return zstd_read(place->frame, place->offset, &got, out, error) &&
           (got == size ||
            error_set(error, ERROR_CORRUPT, "%s: the compressed item at byte %" PRIu64 " ends early",
                      place->file->path, place->frame->offset));
}

bool blob_read(struct blob *blob, uint64_t offset, size_t size, void *out, struct error *error)
{
    struct blob_place place;
    if (offset > blob->size || size > blob->size - offset)
        return error_set(error, ERROR_CORRUPT, "%s: a tensor reaches past its storage", blob->file->path);
    if (!blob_locate(blob, offset, &place, error) || !blob_place_read(&place, size, out, error))
        return false;
    if (current_watcher)
        current_watcher->see(current_watcher->context, &place, out, size);
    return true;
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
