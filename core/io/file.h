/* Source files: opened read-only, read by position, and watched for change. */
#pragma once

#include "base/map.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>

/* O_NONBLOCK keeps a FIFO in a checkpoint from hanging the open. */
enum { FILE_OPEN_FLAGS = O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY };

struct file {
    const char *path;
    uint64_t size;
    struct stat identity; /* as first opened */
    int descriptor;       /* -1 past the descriptor budget: each read then opens the file again */
    struct file_set *set;
    struct file *next;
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
};

void file_set_init(struct file_set *set);
void file_set_destroy(struct file_set *set);

/* Numbers that change when a file, or any file of a set, is written or replaced. */
uint64_t file_stamp(const struct stat *status);
uint64_t file_set_stamp(struct file_set *set);
/* Whether each path still leads to the file that was opened, unchanged. */
bool file_set_is_current(struct file_set *set);

/* A path that does not exist is ERROR_INCOMPLETE. The same path gives the same file. */
struct file *file_open(struct file_set *set, const char *path, struct error *error);

/* Reads exactly `size` bytes as they were when the file was opened, or fails. */
bool file_read(const struct file *file, uint64_t offset, size_t size, void *out, struct error *error);
/* The same, into the arena, with a NUL after the end. */
void *file_load(const struct file *file, uint64_t offset, uint64_t size, struct arena *arena,
                struct error *error);
/* Asks the kernel to start fetching a range. */
void file_prefetch(const struct file *file, uint64_t offset, uint64_t size);

/* Fails with the cause if the file is empty or is a Git LFS pointer, which no parser would explain. */
bool file_check_downloaded(const struct file *file, struct error *error);

/* For CLEANUP. */
void descriptor_close(const int *descriptor);
/* Hands a descriptor on, so that its CLEANUP leaves it open. */
int descriptor_take(int *descriptor);
