/* Source files: opened read-only, read by position, and watched for change. */
#pragma once

#include "base/map.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>

/* O_NONBLOCK keeps a FIFO in a checkpoint from hanging the open. */
enum { FILE_OPEN_FLAGS = O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY };

/* What has happened to a file since it was opened. What is not atomic is under its set's lock. */
struct file_history {
    _Atomic bool has_changed;      /* never undone */
    _Atomic uint64_t vetted_ctime; /* the last at which its bytes were known to be the same */
    _Atomic bool is_read_in_parts; /* which could then be of two versions */
    uint64_t labels;               /* a hash of its mode, owner, link count and presence at that time */
    int watch;                     /* inotify's, or 0 */
};

struct file {
    const char *path;
    uint64_t size;
    struct stat identity; /* as first opened */
    int descriptor;       /* -1 past the descriptor budget: each read then opens the file again */
    struct file_set *set;
    struct file *next;
    struct file_history history;
};

/* Owns every file of one checkpoint. Thread-safe. */
struct file_set {
    pthread_mutex_t lock;
    struct arena arena; /* this and the fields below are under lock */
    struct map by_path;
    struct file *files;
    mode_t readable; /* the read bits that every file, and every folder above one, grants */
    struct timespec newest;
    struct zstd_pool *decoders;
    int watcher; /* an inotify descriptor, or -1 */

    _Atomic double disk_lag_seconds; /* advice.c's own */
};

void file_set_init(struct file_set *set);
void file_set_destroy(struct file_set *set);

/* file_history.c. For a set that stays open for long: from here on, a write to one of its files on a local
 * disk is noticed whatever the writer does to the times. Waits up to a second if one has just been written.
 */
void file_set_watch(struct file_set *set);

/* Numbers that change when a file, or any file of a set, is written or replaced. */
uint64_t file_stamp(const struct stat *status);
uint64_t file_set_stamp(struct file_set *set);
/* Whether each path still leads to the file that was opened, unchanged. */
bool file_set_is_current(struct file_set *set);

/* A path that does not exist is ERROR_INCOMPLETE. The same path gives the same file. */
struct file *file_open(struct file_set *set, const char *path, struct error *error);

/* safe_to_serve.c. For a file whose bytes or text will be shown: fails unless path_is_safe_to_serve holds for
 * the very file that was opened, even if a link is swapped meanwhile. */
struct file *file_open_to_serve(struct file_set *set, const char *path, struct error *error);

/* Reads exactly `size` bytes as they were when the file was opened, or fails. */
bool file_read(const struct file *file, uint64_t offset, size_t size, void *out, struct error *error);
/* The same, into the arena, with a NUL after the end. */
void *file_load(const struct file *file, uint64_t offset, uint64_t size, struct arena *arena,
                struct error *error);
/* file_history.c. On network storage a read is checked against attributes that the kernel has cached. This
 * asks the server about each file that was read in parts, so call it before keeping the result. */
bool files_confirm_unchanged(const struct file *const *files, size_t count, struct error *error);
/* Fails with the cause if the file is empty or is a Git LFS pointer, which no parser would explain. */
bool file_check_downloaded(const struct file *file, struct error *error);

/* For CLEANUP. */
void descriptor_close(const int *descriptor);
/* Hands a descriptor on, so that its CLEANUP leaves it open. */
int descriptor_take(int *descriptor);
