#include "catalog/prefetch.h"

#include "catalog/sources.h"
#include "io/advice.h"
#include "io/decompress.h"

#include <stdlib.h>

enum {
    HEADER_BYTES = 4 << 10,         /* is more than comes before a storage in its archive */
    SMALL_ARCHIVE_BYTES = 32 << 10, /* comes whole, with its neighbours, sooner than its two ends do */
    MOST_RANGES = 1 << 16
};

bool prefetch_add_range(struct prefetch *prefetch, const struct file *file, uint64_t start, uint64_t end)
{
    struct error ignored;
    return prefetch->ranges.count < MOST_RANGES &&
           vector_push(&prefetch->arena, &prefetch->ranges, ((struct file_range){ file, start, end }),
                       &ignored);
}

static bool add_stored(void *context, struct blob *blob, uint64_t offset, uint64_t size, struct error *error)
{
    enum { ZIP_HEADER_BYTES = 256 };
    struct prefetch *prefetch = context;
    uint64_t header_size = blob->header_size, start = blob->offset + header_size + offset;
    uint64_t unknown = blob->kind == BLOB_ZIP_MEMBER && !header_size ? ZIP_HEADER_BYTES : 0;
    (void)error;
    return (!unknown || prefetch_add_range(prefetch, blob->file, blob->offset, blob->offset + unknown)) &&
           (prefetch->wants_only_headers || blob->kind == BLOB_COMPRESSED ||
            prefetch_add_range(prefetch, blob->file, start, start + unknown + size));
}

/* Compression is taken to be even. */
static bool add_archived(void *context, const struct array *array, uint64_t first, uint64_t count)
{
    struct prefetch *prefetch = context;
    const struct blob *archive = array->deferred.archive;
    const struct zstd_frame *frame = archive->frame;
    uint64_t start = frame ? frame->offset : archive->offset, size = frame ? frame->size : archive->size;
    double width = frame ? (double)size / (double)array->count : (double)dtype_size(array->dtype);
    uint64_t from = (uint64_t)((double)first * width), to = (uint64_t)((double)(first + count) * width);
    if (prefetch->wants_only_headers) {
        from = size <= SMALL_ARCHIVE_BYTES ? 0 : size - HEADER_BYTES;
        to = size;
    }
    return prefetch_add_range(prefetch, archive->file, start, start + min_u64(HEADER_BYTES, size)) &&
           prefetch_add_range(prefetch, archive->file, start + min_u64(from, size),
                              start + min_u64(to + HEADER_BYTES, size));
}

void prefetch_add(struct prefetch *prefetch, const struct array *array, uint64_t first, uint64_t count)
{
    struct error ignored; /* the read itself will meet it again */
    if (storage_is_slow())
        sources_visit(
            &(struct source_walk){ add_stored, prefetch, READ_THROUGH_BYTES, &ignored, add_archived }, array,
            first, count);
}

static int compare_ranges(const void *a, const void *b)
{
    const struct file_range *x = a, *y = b;
    if (x->file != y->file)
        return (uintptr_t)x->file < (uintptr_t)y->file ? -1 : 1;
    return (x->start > y->start) - (x->start < y->start);
}

void prefetch_send(struct prefetch *prefetch)
{
    struct file_range *ranges = prefetch->ranges.items;
    size_t count = prefetch->ranges.count;
    if (count)
        qsort(ranges, count, sizeof *ranges, compare_ranges);
    for (size_t i = 0; i < count;) {
        struct file_range joined = ranges[i];
        for (;
             i < count && ranges[i].file == joined.file && ranges[i].start <= joined.end + READ_THROUGH_BYTES;
             i++)
            joined.end = max_u64(joined.end, ranges[i].end);
        file_prefetch(joined.file, joined.start, joined.end - joined.start);
    }
    arena_destroy(&prefetch->arena);
}
