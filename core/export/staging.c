#include "export/staging.h"

#include "base/text.h"
#include "io/file.h"
#include "io/folder.h"
#include "io/path.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

static bool check_replaceable(const char *target, struct arena *arena, struct error *error)
{
    struct stat own, parent;
    const struct folder *folder = folder_open(target, arena, error);
    const char *above = folder ? path_parent(target, arena, error) : NULL;
    if (!above)
        return false;
    if (folder->entries.count) {
        error_set(error, ERROR_SYSTEM, "%s: is not empty, and an export overwrites nothing", target);
        return error_hint(error, "Name a new folder, or remove this one first.");
    }
    if (stat(target, &own) == 0 && stat(above, &parent) == 0 && own.st_dev != parent.st_dev) {
        error_set(error, ERROR_SYSTEM,
                  "%s: is a mount point, which a finished export cannot take the place of", target);
        return error_hint(error, "Name a new folder inside it, such as %s/model.", target);
    }
    return true;
}

/* The part that exists is resolved, and the rest follows as it was typed. */
static const char *resolve_planned(const char *path, struct arena *arena, struct error *error)
{
    size_t size = strlen(path);
    while (size > 1 && path[size - 1] == '/')
        size--;
    if (!(path = arena_string(arena, path, size, error)))
        return NULL;
    const char *name = path_name(path);
    if (access(path, F_OK) == 0 || errno != ENOENT || !*name || text_equals(name, ".") ||
        text_equals(name, ".."))
        return path_resolve(path, arena, error);
    const char *parent = name == path ? "." : path_parent(path, arena, error);
    parent = parent ? resolve_planned(parent, arena, error) : NULL;
    return parent ? path_join(parent, name, arena, error) : NULL;
}

bool staging_plan(struct staging *staging, const char *target, struct arena *arena, struct error *error)
{
    *staging = (struct staging){ .target = resolve_planned(target, arena, error), .folder = -1 };
    if (!staging->target ||
        (access(staging->target, F_OK) == 0 && !check_replaceable(staging->target, arena, error)))
        return false;
    const char *name = path_name(staging->target);
    staging->path = arena_format(arena, error, "%.*s.%.200s.ckptfs-partial", (int)(name - staging->target),
                                 staging->target, name);
    return staging->path != NULL;
}

static int remove_below_top(const char *path, const struct stat *status, int type, struct FTW *position)
{
    (void)status;
    (void)type;
    return position->level ? remove(path) : 0;
}

static bool empty_out(const char *path)
{
    return nftw(path, remove_below_top, 8, FTW_DEPTH | FTW_PHYS | FTW_MOUNT) == 0;
}

static bool make_parents(const char *path, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    const char *parent = path_parent(path, &scratch, error);
    return parent && (path_is_folder(parent) ||
                      (make_parents(parent, error) &&
                       (mkdir(parent, 0777) == 0 || errno == EEXIST || error_errno(error, "%s", parent))));
}

bool staging_begin(struct staging *staging, struct error *error)
{
    if (!make_parents(staging->path, error))
        return false;
    if (mkdir(staging->path, 0700) != 0 && errno != EEXIST)
        return error_errno(error, "cannot write beside %s", staging->target);
    CLEANUP(descriptor_close)
    int folder = open(staging->path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    struct stat opened, named;
    if (folder < 0 || fstat(folder, &opened) != 0)
        return error_errno(error, "%s", staging->path);
    /* Some network filesystems have no locks, and there the user must not start two at once. */
    bool is_taken = flock(folder, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    if (is_taken || lstat(staging->path, &named) != 0 || named.st_ino != opened.st_ino)
        return error_set(error, ERROR_SYSTEM, "%s: another export is writing it", staging->target);
    if (!empty_out(staging->path))
        return error_errno(error, "%s: cannot clear what an earlier export left", staging->path);
    staging->folder = descriptor_take(&folder);
    return true;
}

bool staging_commit(struct staging *staging, mode_t mode, struct error *error)
{
    /* Filesystems with no modes of their own refuse the change, and have set theirs already. */
    fchmod(staging->folder, mode);
    if (fsync(staging->folder) != 0 || rename(staging->path, staging->target) != 0)
        return error_errno(error, "%s", staging->target);
    CLEANUP(descriptor_close) int parent = openat(staging->folder, "..", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    close(staging->folder);
    staging->folder = -1;
    return parent < 0 || fsync(parent) == 0 ||
           error_errno(error, "%s: cannot flush the folder above", staging->target);
}

void staging_close(struct staging *staging)
{
    if (staging->folder < 0)
        return;
    empty_out(staging->path);
    rmdir(staging->path);
    close(staging->folder);
}
