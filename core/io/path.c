#include "io/path.h"

#include "base/text.h"

#include <limits.h>
#include <mntent.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const char *path_join(const char *folder, const char *name, struct arena *arena, struct error *error)
{
    return arena_format(arena, error, "%s%s%s", folder, text_ends_with(folder, "/") ? "" : "/", name);
}

const char *path_name(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

const char *path_parent(const char *path, struct arena *arena, struct error *error)
{
    size_t size = (size_t)(path_name(path) - path);
    return arena_string(arena, path, size > 1 ? size - 1 : size, error);
}

const char *path_resolve(const char *path, struct arena *arena, struct error *error)
{
    char real[PATH_MAX];
    if (realpath(path, real))
        return arena_string(arena, real, strlen(real), error);
    error_errno(error, "%s", path);
    return NULL;
}

bool path_is_folder(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

bool path_is_within(const char *path, const char *folder)
{
    const char *rest = text_after(path, folder);
    return rest && (!*rest || *rest == '/' || text_equals(folder, "/"));
}

bool path_is_on(const char *path, const char *type)
{
    FILE *table = setmntent("/proc/self/mounts", "re");
    char line[3 * PATH_MAX];
    size_t longest = 0;
    bool is_on = false;
    if (!table)
        return false;
    for (struct mntent entry; getmntent_r(table, &entry, line, sizeof line);)
        if (path_is_within(path, entry.mnt_dir) && strlen(entry.mnt_dir) >= longest) {
            longest = strlen(entry.mnt_dir);
            is_on = text_equals(entry.mnt_type, type);
        }
    endmntent(table);
    return is_on;
}

mode_t path_granted(const struct stat *status, mode_t bit)
{
    bool others = status->st_mode & bit, group = status->st_mode & bit << 3;
    bool our_group = status->st_gid == getegid() ? group : others;
    return S_IRUSR | (our_group ? S_IRGRP : 0) | (others && group ? S_IROTH : 0);
}

mode_t path_readable_by(const char *path, const struct stat *own)
{
    char real[PATH_MAX];
    if (!realpath(path, real))
        return S_IRUSR;
    mode_t readable = path_granted(own, S_IROTH);
    struct stat status;
    for (char *slash; (slash = strrchr(real, '/')) && slash != real;) {
        *slash = '\0';
        readable &= stat(real, &status) == 0 ? path_granted(&status, S_IXOTH) : S_IRUSR;
    }
    return readable;
}
