#include "export/staging.h"

#include "base/text.h"
#include "export/removal.h"
#include "io/file.h"
#include "io/listing.h"
#include "io/path.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/random.h>
#include <unistd.h>
#include <xxhash.h>

enum { LONGEST_KEPT_NAME = 160 };

mode_t staging_folder_mode(mode_t readable)
{
    return readable | readable >> 2 | S_IRWXU;
}

bool staging_flush(int holder, const char *name)
{
    CLEANUP(descriptor_close) int folder = openat(holder, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    /* A folder that we may only write to cannot be flushed, and neither can any on some filesystems. */
    return folder < 0 ? errno == EACCES : fsync(folder) == 0 || errno == EINVAL;
}

bool staging_failed(const char *target, const char *name, struct error *error)
{
    int cause = errno;
    error_errno(error, "cannot write %s%s%s", target, name ? "/" : "", name ? name : "");
    if (cause == ENOSPC || cause == EDQUOT)
        return error_hint(error, "Free some space, or mount the checkpoint, which needs none.");
    return cause == ENOENT && error_hint(error, "Its unfinished folder was removed, as another export to the "
                                                "same place would do. Run one at a time.");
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

bool staging_plan(struct staging *staging, const char *target, mode_t readable, struct arena *arena,
                  struct error *error)
{
    struct stat status;
    staging->arena = arena;
    if (!(staging->target = resolve_planned(target, arena, error)) ||
        !(staging->above = path_parent(staging->target, arena, error)))
        return false;
    /* It uploads after a flush has returned, and a rename leaves behind a file whose upload is under way. */
    if (path_is_on(staging->target, "fuse.rclone")) {
        error_set(error, ERROR_SYSTEM, "%s: is on an rclone mount, which can lose files of a finished export",
                  target);
        return error_hint(
            error, "Export to a local disk, or mount the checkpoint with --plain, and `rclone copy` that.");
    }
    staging->replaces_folder = lstat(staging->target, &status) == 0 && S_ISDIR(status.st_mode);
    /* Whoever made the target private wants it to stay so. */
    staging->mode =
        staging_folder_mode(readable) & (staging->replaces_folder ? status.st_mode | S_IRWXU : 0777);
    const char *name = path_name(staging->target);
    staging->prefix =
        strlen(name) <= LONGEST_KEPT_NAME
            ? arena_format(arena, error, ".%s.ckptfs-", name)
            : arena_format(arena, error, ".%016" PRIx64 ".ckptfs-", XXH3_64bits(name, strlen(name)));
    return staging->prefix != NULL;
}

bool staging_is_taken(const struct staging *staging)
{
    CLEANUP(listing_close) DIR *listing = listing_open(AT_FDCWD, staging->target);
    return listing && listing_next(listing);
}

bool staging_check_target(const struct staging *staging, struct error *error)
{
    const char *target = staging->target;
    struct stat own, parent;
    if (lstat(target, &own) != 0)
        return errno == ENOENT || error_errno(error, "%s", target);
    if (!S_ISDIR(own.st_mode) || staging_is_taken(staging)) {
        error_set(error, ERROR_SYSTEM, "%s: is not %s, and an export overwrites nothing", target,
                  S_ISDIR(own.st_mode) ? "empty" : "a folder");
        return error_hint(error, "Name a new folder, or remove this one first.");
    }
    if (stat(staging->above, &parent) == 0 && own.st_dev != parent.st_dev) {
        error_set(error, ERROR_SYSTEM,
                  "%s: is a mount point, which a finished export cannot take the place of", target);
        return error_hint(error, "Name a new folder inside it, such as %s/model.", target);
    }
    return true;
}

static bool make_folders(const char *path, struct arena *arena, struct error *error)
{
    if (path_is_folder(path))
        return true;
    const char *parent = path_parent(path, arena, error);
    return parent && make_folders(parent, arena, error) &&
           (((mkdir(path, 0777) == 0 || errno == EEXIST) && staging_flush(AT_FDCWD, parent)) ||
            staging_failed(path, NULL, error));
}

const char *staging_new_name(const struct staging *staging, const char *kind, struct error *error)
{
    uint64_t number;
    if (getrandom(&number, sizeof number, 0) == sizeof number)
        return arena_format(staging->arena, error, "%s%s%016" PRIx64, staging->prefix, kind, number);
    error_errno(error, "%s: cannot get a random name", staging->target);
    return NULL;
}

bool staging_begin(struct staging *staging, const char *kind, struct error *error)
{
    const char *name = staging_new_name(staging, kind, error);
    struct stat status;
    if (!name || !make_folders(staging->above, staging->arena, error))
        return false;
    staging->parent = open(staging->above, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (staging->parent < 0 || mkdirat(staging->parent, name, staging->mode) != 0)
        return staging_failed(staging->target, NULL, error);
    staging->name = name;
    staging->folder = openat(staging->parent, name, FOLDER_OPEN_FLAGS);
    if (staging->folder < 0 || fstat(staging->folder, &status) != 0)
        return staging_failed(staging->target, NULL, error);
    staging->owner = status.st_uid;
    /* Only a courtesy: where locks do not work, a second export clears this one away, and it fails. */
    flock(staging->folder, LOCK_EX | LOCK_NB);
    return true;
}

bool staging_publish(const struct staging *staging, int holder, const char *name, struct error *error)
{
    const char *target_name = path_name(staging->target);
    if (renameat(holder, name, staging->parent, target_name) != 0) {
        staging_failed(staging->target, NULL, error);
        staging_check_target(staging, error); /* for its better words, if that is the cause */
        return false;
    }
    if (staging_flush(staging->parent, "."))
        return true;
    staging_failed(staging->target, NULL, error);
    if (renameat(staging->parent, target_name, holder, name) == 0 && staging->replaces_folder)
        mkdirat(staging->parent, target_name, staging->mode);
    return false;
}

void staging_close(struct staging *staging)
{
    if (staging->name)
        remove_tree(staging->parent, staging->name);
    descriptor_close(&staging->folder);
    descriptor_close(&staging->parent);
}
