#include "mount_table.h"

#include <errno.h>
#include <mntent.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/statvfs.h>
#include <sys/wait.h>
#include <unistd.h>

bool mount_table_resolve(const char *given, char path[PATH_MAX])
{
    char copy[PATH_MAX], parent[PATH_MAX];
    if (realpath(given, path))
        return true;
    size_t size = (size_t)snprintf(copy, sizeof copy, "%s%s", *given == '/' ? "/" : "./", given);
    if (size >= sizeof copy)
        return false;
    while (size > 2 && copy[size - 1] == '/')
        copy[--size] = '\0';
    char *slash = strrchr(copy, '/');
    *slash = '\0';
    return realpath(copy, parent) &&
           snprintf(path, PATH_MAX, "%s/%s", strcmp(parent, "/") == 0 ? "" : parent, slash + 1) < PATH_MAX;
}

bool mount_table_is_ours(const char *path)
{
    FILE *table = setmntent("/proc/self/mounts", "re");
    bool is_ours = false;
    for (const struct mntent *entry; table && (entry = getmntent(table));)
        if (strcmp(entry->mnt_dir, path) == 0)
            is_ours = strcmp(entry->mnt_type, "fuse.ckptfs") == 0;
    if (table)
        endmntent(table);
    return is_ours;
}

/* stat would be answered from the kernel's cache. A request that the daemon's death overtakes is aborted. */
bool mount_table_is_dead(const char *path)
{
    return mount_table_is_ours(path) && statvfs(path, &(struct statvfs){ 0 }) != 0 &&
           (errno == ENOTCONN || errno == ECONNABORTED);
}

/* Users unmount through libfuse's setuid helper. */
static bool remove_as_user(const char *path, int flags)
{
    char *arguments[] = { "fusermount3", flags & MNT_DETACH ? "-uqz" : "-uq", "--", (char *)path, NULL };
    pid_t child;
    int status;
    bool is_removed = posix_spawnp(&child, arguments[0], NULL, NULL, arguments, environ) == 0 &&
                      waitpid(child, &status, 0) == child && status == 0;
    errno = EPERM;
    return is_removed;
}

bool mount_table_remove(const char *path, int flags)
{
    return umount2(path, flags | UMOUNT_NOFOLLOW) == 0 || (errno == EPERM && remove_as_user(path, flags));
}
