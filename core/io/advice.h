/* Telling the kernel what to read ahead, and learning from the reads whether that is needed. */
#pragma once

#include "io/file.h"

enum {
    ADVICE_BYTES =
        128 << 10, /* the kernel cuts advice short at the device's largest request, which may be this small */
    READ_THROUGH_BYTES = 4 << 10 /* a gap of this size costs about what another read does */
};

/* For file.c: a source has been opened, or read. */
void advice_start(int descriptor, const struct stat *status);
void advice_note_read(const struct file *file, size_t size, double seconds);

/* Whether any source has lately kept a reader waiting. Prefetching what is cached only costs time. */
bool storage_is_slow(void);
/* Asks the kernel to start fetching a range. */
void file_prefetch(const struct file *file, uint64_t offset, uint64_t size);
/* Keeps ahead of a reader that goes from `start` to `end` in order, and is about to read `size` bytes at
 * `offset`. */
void file_prefetch_along(const struct file *file, uint64_t start, uint64_t end, uint64_t offset, size_t size);
/* Asks for both ends of a file at once, where containers keep their tables of contents. */
void file_prefetch_ends(const struct file *file);
/* On slow storage, opens many files side by side and asks for their ends. Whoever opens one next meets its
 * error. */
void files_open_ahead(struct file_set *set, const text_list *paths);
