/* Paths as text, and the few questions that we ask the filesystem about one. */
#pragma once

#include "base/arena.h"

#include <sys/stat.h>

const char *path_join(const char *folder, const char *name, struct arena *arena, struct error *error);
/* The last part of a path that has no trailing slash. */
const char *path_name(const char *path);
/* The folder above an absolute path. */
const char *path_parent(const char *path, struct arena *arena, struct error *error);
/* Absolute, with every link followed. */
const char *path_resolve(const char *path, struct arena *arena, struct error *error);

bool path_is_folder(const char *path);
/* Whether `path` is `folder` or lies below it. Both are resolved. */
bool path_is_within(const char *path, const char *folder);

/* Whether a resolved path, which need not exist, lies on a filesystem of a type such as "fuse.rclone". */
bool path_is_on(const char *path, const char *type);

/* safe_to_serve.c, which has the rules. Whether a file may be shown, given the links on the way to it. Every
 * link in `path` counts as a stranger's, so resolve the part that the user named. */
bool path_is_safe_to_serve(const char *path);
/* Whether a folder is evidently a model's, a tokenizer's or a checkpoint's. */
bool path_is_model_folder(const char *path);

/* As read bits, who besides us has the permission whose bit for others is `bit`. */
mode_t path_granted(const struct stat *status, mode_t bit);
/* The read bits that a copy owned by us may have without being more readable than `path`. */
mode_t path_readable_by(const char *path, const struct stat *own);
