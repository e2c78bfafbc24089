/* What is mounted where. The kernel's table is asked, since a dead mount cannot be looked at, and a look at
 * an automount point would set it off. */
#pragma once

#include <limits.h>
#include <stdbool.h>

/* As realpath, but the last part may be a dead mount. */
bool mount_table_resolve(const char *given, char path[PATH_MAX]);

/* Whether the topmost mount on a resolved path is one of ckptfs, and whether its daemon is gone too. */
bool mount_table_is_ours(const char *path);
bool mount_table_is_dead(const char *path);

/* `flags` is 0 or MNT_DETACH. Sets errno. */
bool mount_table_remove(const char *path, int flags);
