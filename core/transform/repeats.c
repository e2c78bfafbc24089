#include "transform/transform.h"

/* Ties and expanded buffers repeat a little. */
#define FREE_BYTES (UINT64_C(8) << 30)
enum { MOST_RATIO = 128 };

bool transform_check_repeats(const struct catalog *catalog, const struct file_set *files, struct error *error)
{
    double stored = 0, served = 0;
    double ratio = files->decoders ? ZSTD_MOST_RATIO : MOST_RATIO;
    for (const struct file *file = files->files; file; file = file->next)
        stored += (double)file->size;
    vector_each (tensor, &catalog->tensors)
        served += (*tensor)->values ? (double)array_bytes((*tensor)->values) : 0;
    return served <= FREE_BYTES + ratio * stored ||
           error_set(error, ERROR_UNSUPPORTED,
                     "its tensors come to %.0f bytes, past the limit of %.0f times the %.0f in its files",
                     served, ratio, stored);
}
