/* Serves a checkpoint through FUSE. */
#pragma once

#include "ckptfs.h"

struct server_options {
    const char *source, *mount_point; /* the second resolved */
    const char *const *fuse_options;
    size_t fuse_option_count;
    bool has_fixed_threads; /* the user chose their number */
    void (*on_mounted)(void *context);
    void (*on_error)(void *context, const struct ckptfs_error *error); /* of a read, from any thread */
    void *context;
};

/* Returns once the folder is unmounted or a signal arrives. */
bool server_run(struct ckptfs *checkpoint, const struct server_options *options, struct ckptfs_error *error);

/* Unmounts a folder that ckptfs serves, or served until it was killed. */
bool server_unmount(const char *mount_point, struct ckptfs_error *error);

/* refusal.c. Finds out why mounting failed, and returns false. */
bool server_explain_refusal(const char *mount_point, struct ckptfs_error *error);

/* Fills `error`, and returns false. `hint` is printed as it is. */
bool server_fail(struct ckptfs_error *error, const char *hint, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
