#include "io/file.h"

#include "base/shape.h"
#include "base/text.h"
#include "io/advice.h"
#include "io/decompress.h"
#include "io/file_history.h"
#include "io/pace.h"
#include "io/path.h"

#include <errno.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>
#include <xxhash.h>

void descriptor_close(const int *descriptor)
{
    if (*descriptor >= 0)
        close(*descriptor);
}

int descriptor_take(int *descriptor)
{
    int taken = *descriptor;
    *descriptor = -1;
    return taken;
}

void file_set_init(struct file_set *set)
{
    *set = (struct file_set){ .lock = PTHREAD_MUTEX_INITIALIZER, .readable = 0444, .watcher = -1 };
}

void file_set_destroy(struct file_set *set)
{
    for (struct file *file = set->files; file; file = file->next)
        descriptor_close(&file->descriptor);
    descriptor_close(&set->watcher);
    zstd_pool_destroy(set->decoders);
    arena_destroy(&set->arena);
}

uint64_t file_stamp(const struct stat *status)
{
    const int64_t facts[] = { (int64_t)status->st_ino, status->st_size,        status->st_mtim.tv_sec,
                              status->st_mtim.tv_nsec, status->st_ctim.tv_sec, status->st_ctim.tv_nsec };
    return XXH3_64bits(facts, sizeof facts);
}

static const struct file *first_file(struct file_set *set)
{
    pthread_mutex_lock(&set->lock);
    const struct file *first = set->files;
    pthread_mutex_unlock(&set->lock);
    return first;
}

uint64_t file_set_stamp(struct file_set *set)
{
    uint64_t sum = 0; /* since threads open them in no fixed order */
    for (const struct file *file = first_file(set); file; file = file->next)
        sum += XXH3_64bits_withSeed(file->path, strlen(file->path), file_stamp(&file->identity));
    return sum;
}

bool file_set_is_current(struct file_set *set)
{
    struct stat status;
    for (const struct file *file = first_file(set); file; file = file->next)
        if (stat(file->path, &status) != 0 || file_stamp(&status) != file_stamp(&file->identity))
            return false;
    return true;
}

/* The kernel gives the lowest free number, so a high one shows that the process is running out. */
static bool is_within_budget(int descriptor)
{
    struct rlimit limit;
    return getrlimit(RLIMIT_NOFILE, &limit) == 0 && (rlim_t)descriptor < limit.rlim_cur / 4 * 3;
}

/* The descriptors past the budget are shared by threads that each hold one for a moment. */
static int open_patiently(const char *path)
{
    enum { MOST_TRIES = 1000, PAUSE_MICROSECONDS = 1000 };
    int descriptor = open(path, FILE_OPEN_FLAGS);
    for (int tries = 1; descriptor < 0 && errno == EMFILE && tries < MOST_TRIES; tries++) {
        usleep(PAUSE_MICROSECONDS);
        descriptor = open(path, FILE_OPEN_FLAGS);
    }
    return descriptor;
}

static struct file *adopt(struct file_set *set, const char *path, int *descriptor, const struct stat *status,
                          struct error *error)
{
    struct file *file = map_get(&set->by_path, path);
    if (file)
        return file;
    if (!(file = arena_new(&set->arena, struct file, error)) ||
        !(path = arena_string(&set->arena, path, strlen(path), error)) ||
        !map_put(&set->by_path, &set->arena, path, file, error))
        return NULL;
    *file = (struct file){ path, (uint64_t)status->st_size, *status, -1, set, set->files, { 0 } };
    file_history_start(file);
    if (is_within_budget(*descriptor))
        file->descriptor = descriptor_take(descriptor);
    set->files = file;
    if (status->st_mtim.tv_sec > set->newest.tv_sec ||
        (status->st_mtim.tv_sec == set->newest.tv_sec && status->st_mtim.tv_nsec > set->newest.tv_nsec))
        set->newest = status->st_mtim;
    return file;
}

struct file *file_open(struct file_set *set, const char *path, struct error *error)
{
    pthread_mutex_lock(&set->lock);
    struct file *known = map_get(&set->by_path, path);
    pthread_mutex_unlock(&set->lock);
    if (known)
        return known;

    CLEANUP(descriptor_close) int descriptor = open_patiently(path);
    struct stat status;
    if (descriptor < 0 || fstat(descriptor, &status) != 0) {
        bool is_absent = errno == ENOENT;
        error_errno(error, "%s", path);
        error->kind = is_absent ? ERROR_INCOMPLETE : ERROR_SYSTEM;
        return NULL;
    }
    if (!S_ISREG(status.st_mode))
        return error_null(error, ERROR_CORRUPT, "%s: is not a regular file", path);
    mode_t readable = path_readable_by(path, &status);
    advice_start(descriptor, &status);
    pthread_mutex_lock(&set->lock);
    set->readable &= readable;
    struct file *file = adopt(set, path, &descriptor, &status, error);
    pthread_mutex_unlock(&set->lock);
    return file;
}

bool file_read(const struct file *file, uint64_t offset, size_t size, void *out, struct error *error)
{
    if (offset > file->size || size > file->size - offset)
        return error_set(error, ERROR_INCOMPLETE, "%s: is cut short at %" PRIu64 " bytes", file->path,
                         file->size);
    CLEANUP(descriptor_close) int reopened = file->descriptor < 0 ? open_patiently(file->path) : -1;
    int descriptor = file->descriptor < 0 ? reopened : file->descriptor;
    if (descriptor < 0)
        return error_errno(error, "%s", file->path);

    size_t done = 0;
    double started_at = pace_now();
    while (done < size) {
        ssize_t got = pread(descriptor, (char *)out + done, size - done, (off_t)(offset + done));
        if (got == 0)
            break;
        if (got < 0 && errno != EINTR)
            return error_errno(error, "%s", file->path);
        done += got > 0 ? (size_t)got : 0;
    }
    advice_note_read(file, size, pace_now() - started_at);
    if (size < file->size && !file->history.is_read_in_parts)
        ((struct file *)file)->history.is_read_in_parts = true;
    /* A write moves the mtime before it moves any byte, so checking afterwards leaves no window. */
    return file_history_check(file, descriptor, error) &&
           (done == size ||
            error_set(error, ERROR_INCOMPLETE, "%s: is shorter than its stated size", file->path));
}

void *file_load(const struct file *file, uint64_t offset, uint64_t size, struct arena *arena,
                struct error *error)
{
    /* A size that the file cannot hold fails in file_read, before anything is stored. */
    void *bytes = arena_array(arena, 1, size <= file->size ? size + 1 : 0, error);
    if (bytes && size > ADVICE_BYTES && storage_is_slow())
        file_prefetch(file, offset, size);
    return bytes && file_read(file, offset, size, bytes, error) ? bytes : NULL;
}

bool file_check_downloaded(const struct file *file, struct error *error)
{
    char start[1024] = "";
    if (file->size == 0)
        return error_set(error, ERROR_INCOMPLETE, "%s: is empty", file->path);
    if (file->size >= sizeof start)
        return true;
    if (!file_read(file, 0, file->size, start, error))
        return false;
    if (!text_after(start, "version https://git-lfs"))
        return true;
    error_set(error, ERROR_INCOMPLETE, "%s: is a Git LFS pointer, not the file itself", file->path);
    return error_hint(error, "Run `git lfs pull` in its repository.");
}
