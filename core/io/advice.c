#include "io/advice.h"

#include "base/parallel.h"
#include "base/shape.h"
#include "io/pace.h"

#include <math.h>
#include <sys/sysmacros.h>
#include <sys/uio.h>

/* When a source was last found not to be cached. */
static _Atomic double waited_at;

bool storage_is_slow(void)
{
    return pace_now() - waited_at < 1;
}

/* What the kernel reads ahead by itself it caches in large pages, and what we advise in small ones. Those
 * take four times the processor to fill, and three times to read again. So long runs on a disk are left to
 * the kernel until their readers have lost this much time, against this rate, by its short window. */
enum { LONG_RUN_BYTES = 1 << 20, BULK_READ_BYTES = 64 << 10 };
static const double most_lag_seconds = 0.05, least_bytes_per_second = 0.4e9;

static bool is_on_disk(const struct stat *status)
{
    return major(status->st_dev) != 0;
}

static bool kernel_keeps_up(const struct file *file)
{
    return is_on_disk(&file->identity) && file->set->disk_lag_seconds < most_lag_seconds;
}

void advice_start(int descriptor, const struct stat *status)
{
    /* Once the kernel has guessed as well, a busy FUSE mount drops our advice. */
    posix_fadvise(descriptor, 0, 0, is_on_disk(status) ? POSIX_FADV_NORMAL : POSIX_FADV_RANDOM);
}

/* Threads may lose each other's updates, which only delays the verdict. */
static void note_lag(struct file_set *set, double seconds)
{
    double lag = set->disk_lag_seconds;
    if (lag < most_lag_seconds && (lag > 0 || seconds > 0))
        set->disk_lag_seconds = fmax(lag + seconds, 0);
}

void advice_note_read(const struct file *file, size_t size, double seconds)
{
    /* The page cache answers in microseconds, at several GB/s. */
    if (seconds > 100e-6 + (double)size / 1e9)
        waited_at = pace_now();
    if (size >= BULK_READ_BYTES && is_on_disk(&file->identity))
        note_lag(file->set, seconds - (double)size / least_bytes_per_second);
}

void file_prefetch(const struct file *file, uint64_t offset, uint64_t size)
{
    uint64_t end = min_u64(offset + size, file->size);
    char last;
    /* Advice costs a look at every page, so a range whose end is already cached gets none. */
    if (file->descriptor < 0 || offset >= end || (size >= LONG_RUN_BYTES && kernel_keeps_up(file)) ||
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

void file_prefetch_ends(const struct file *file)
{
    enum { END_BYTES = 16 << 10 };
    if (!storage_is_slow())
        return;
    file_prefetch(file, 0, END_BYTES);
    if (file->size > END_BYTES)
        file_prefetch(file, file->size - END_BYTES, END_BYTES);
}

struct opener {
    struct file_set *set;
    const text_list *paths;
};

static bool open_ahead(void *context, size_t index, struct error *error)
{
    const struct opener *opener = context;
    const struct file *file = file_open(opener->set, opener->paths->items[index], error);
    if (file)
        file_prefetch_ends(file);
    return file != NULL;
}

void files_open_ahead(struct file_set *set, const text_list *paths)
{
    struct error ignored;
    if (paths->count > 1 && storage_is_slow())
        parallel_run(paths->count, 4 * IO_THREADS, open_ahead, &(struct opener){ set, paths }, &ignored);
}
