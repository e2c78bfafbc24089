#include "io/file_history.h"

#include "base/parallel.h"
#include "base/shape.h"
#include "io/pace.h"

#include <linux/magic.h>
#include <sys/inotify.h>
#include <sys/vfs.h>
#include <unistd.h>
#include <xxhash.h>

static uint64_t nanoseconds(struct timespec time)
{
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

static uint64_t hash_labels(const struct stat *status, bool is_at_its_path)
{
    const uint64_t labels[] = { status->st_mode, status->st_uid, status->st_gid, status->st_nlink,
                                is_at_its_path };
    return XXH3_64bits(labels, sizeof labels);
}

void file_history_start(struct file *file)
{
    file->history.vetted_ctime = nanoseconds(file->identity.st_ctim);
    file->history.labels = hash_labels(&file->identity, true);
}

/* Each watch reports once. Any news but a write, such as that a mapping may have written, only ends it. */
static void collect_events(struct file_set *set)
{
    struct inotify_event event;
    while (set->watcher >= 0 && read(set->watcher, &event, sizeof event) == sizeof event)
        for (struct file *file = set->files; file; file = file->next)
            if (file->history.watch == event.wd || event.mask & IN_Q_OVERFLOW) {
                file->history.watch = 0;
                if (event.mask & IN_MODIFY)
                    file->history.has_changed = true;
            }
}

/* inotify does not hear of what other machines write. */
static bool is_local(const char *path)
{
    enum { ZFS_MAGIC = 0x2fc12fc1 };
    static const uint32_t kinds[] = { EXT4_SUPER_MAGIC,     XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC,
                                      F2FS_SUPER_MAGIC,     ZFS_MAGIC,       TMPFS_MAGIC,
                                      OVERLAYFS_SUPER_MAGIC };
    struct statfs filesystem;
    if (statfs(path, &filesystem) != 0)
        return false;
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if ((uint32_t)filesystem.f_type == kinds[i])
            return true;
    return false;
}

static void add_watch(struct file *file)
{
    struct stat now;
    int watch = inotify_add_watch(file->set->watcher, file->path, IN_MODIFY | IN_CLOSE_WRITE | IN_ONESHOT);
    if (watch > 0 && stat(file->path, &now) == 0 && file_stamp(&now) == file_stamp(&file->identity))
        file->history.watch = watch;
}

/* A write in the same tick as the last would move no time. Times are in whole seconds, or the kernel's ticks.
 */
static void wait_for_next_tick(struct timespec changed)
{
    double tick = changed.tv_nsec ? 0.01 : 1.01, age = pace_age(changed);
    if (age >= 0 && age < tick)
        usleep((useconds_t)((tick - age) * 1e6));
}

void file_set_watch(struct file_set *set)
{
    const struct file *previous = NULL;
    bool can_watch = false;
    pthread_mutex_lock(&set->lock);
    set->watcher = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
    for (struct file *file = set->files; file; previous = file, file = file->next) {
        if (!previous || previous->identity.st_dev != file->identity.st_dev)
            can_watch = set->watcher >= 0 && is_local(file->path);
        if (can_watch)
            add_watch(file);
    }
    for (const struct file *file = set->files; file; file = file->next)
        wait_for_next_tick(file->identity.st_ctim);
    collect_events(set);
    pthread_mutex_unlock(&set->lock);
}

static bool has_same_size_and_mtime(const struct file *file, const struct stat *now)
{
    const struct stat *then = &file->identity;
    /* Some filesystems renumber a file, and one that is held open cannot have become another. */
    return (file->descriptor >= 0 || now->st_ino == then->st_ino) && now->st_size == then->st_size &&
           nanoseconds(now->st_mtim) == nanoseconds(then->st_mtim);
}

/* Needs the set's lock. Looks again, since another thread may have seen a later state. */
static bool excuse_ctime(struct file *file, int descriptor)
{
    struct file_history *history = &file->history;
    struct stat now, named;
    if (fstat(descriptor, &now) != 0 || !has_same_size_and_mtime(file, &now))
        return false;
    if (nanoseconds(now.st_ctim) == history->vetted_ctime)
        return true;
    collect_events(file->set);
    uint64_t labels = hash_labels(&now, stat(file->path, &named) == 0 && named.st_ino == now.st_ino);
    /* A file that is not held open may have been deleted, and its number given to another. */
    if (history->has_changed || (!history->watch && (labels == history->labels || file->descriptor < 0)))
        return false;
    history->labels = labels;
    history->vetted_ctime = nanoseconds(now.st_ctim);
    return true;
}

bool file_history_check(const struct file *shared, int descriptor, struct error *error)
{
    struct file *file = (struct file *)shared;
    struct stat now;
    if (fstat(descriptor, &now) != 0)
        return error_errno(error, "%s", file->path);
    if (!has_same_size_and_mtime(file, &now) || nanoseconds(now.st_ctim) != file->history.vetted_ctime) {
        pthread_mutex_lock(&file->set->lock);
        if (!has_same_size_and_mtime(file, &now) || !excuse_ctime(file, descriptor))
            file->history.has_changed = true;
        pthread_mutex_unlock(&file->set->lock);
    }
    if (!file->history.has_changed)
        return true;
    error_set(error, ERROR_INCOMPLETE, "%s: changed after it was opened", file->path);
    error_record_hint(error, "Wait until nothing is writing to it, then mount or export again.");
    fault_note(error);
    return false;
}

/* One that has gone since its last read is no worse for that. */
static bool confirm(void *files, size_t index, struct error *error)
{
    const struct file *file = ((const struct file **)files)[index];
    struct statx fresh;
    if (!file->history.is_read_in_parts)
        return true;
    CLEANUP(descriptor_close) int reopened = file->descriptor < 0 ? open(file->path, FILE_OPEN_FLAGS) : -1;
    int descriptor = file->descriptor < 0 ? reopened : file->descriptor;
    return descriptor < 0 ||
           statx(descriptor, "", AT_EMPTY_PATH | AT_STATX_FORCE_SYNC, STATX_BASIC_STATS, &fresh) != 0 ||
           file_history_check(file, descriptor, error);
}

bool files_confirm_unchanged(const struct file *const *files, size_t count, struct error *error)
{
    enum { FILES_PER_THREAD = 16 };
    return parallel_run(count, (unsigned)min_u64(1 + count / FILES_PER_THREAD, IO_THREADS), confirm,
                        (void *)files, error);
}
