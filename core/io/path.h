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

/* Whether a file's bytes may be served unparsed. A link in a stranger's checkpoint could name any file
 * of ours, so it must keep its name, stay in its folder, or lead into a cache that stores files by hash. */
bool path_is_safe_to_serve(const char *path);

/* As read bits, who besides us has the permission whose bit for others is `bit`. */
mode_t path_granted(const struct stat *status, mode_t bit);
/* The read bits that a copy owned by us may have without being more readable than `path`. */
mode_t path_readable_by(const char *path, const struct stat *own);
