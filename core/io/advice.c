#include "io/advice.h"

#include "base/shape.h"
#include "io/pace.h"

#include <sys/sysmacros.h>
#include <sys/uio.h>

/* When a source was last found not to be cached. */
static _Atomic double waited_at;

bool storage_is_slow(void)
{
    return pace_now() - waited_at < 1;
}

void advice_start(int descriptor, const struct stat *status)
{
    (void)status;
    /* We say what to read ahead. Once the kernel has guessed as well, a busy FUSE mount drops our advice. */
    posix_fadvise(descriptor, 0, 0, POSIX_FADV_RANDOM);
}

/* The page cache answers in microseconds, at several GB/s. */
void advice_note_read(const struct file *file, size_t size, double seconds)
{
    (void)file;
    if (seconds > 100e-6 + (double)size / 1e9)
        waited_at = pace_now();
}

void file_prefetch(const struct file *file, uint64_t offset, uint64_t size)
{
    uint64_t end = min_u64(offset + size, file->size);
    char last;
    /* Advice costs a look at every page, so a range whose end is already cached gets none. */
    if (file->descriptor < 0 || offset >= end ||
        preadv2(file->descriptor, &(struct iovec){ &last, 1 }, 1, (off_t)(end - 1), RWF_NOWAIT) == 1)
        return;
    waited_at = pace_now();
    for (uint64_t step; offset < end; offset += step) {
        step = min_u64(end - offset, ADVICE_BYTES - offset % 4096);
        posix_fadvise(file->descriptor, (off_t)offset, (off_t)step, POSIX_FADV_WILLNEED);
    }
}

void file_prefetch_along(const struct file *file, uint64_t start, uint64_t end, uint64_t offset, size_t size)
{
    enum { STEP_BYTES = 2 << 20 };
    uint64_t steps = (offset + size - start) / STEP_BYTES,
             to = min_u64(start + (steps + 2) * STEP_BYTES, end);
    if (end - start > ADVICE_BYTES && (offset == start || (offset - start) / STEP_BYTES != steps) &&
        storage_is_slow())
        file_prefetch(file, offset, to - offset);
}
