#include "server.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <mntent.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/wait.h>
#include <unistd.h>

/* A mount whose daemon was killed cannot be looked at, so then only the folder above it is resolved. */
static bool resolve(const char *given, char path[PATH_MAX])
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

static bool is_our_mount(const char *path)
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

static bool is_below(const char *path, const char *folder)
{
    size_t size = strlen(folder);
    return path && strncmp(path, folder, size) == 0 && strchr("/\n", path[size]);
}

static bool has_link_below(const char *process, const char *folder)
{
    char pattern[64], target[PATH_MAX];
    glob_t links;
    bool has_one = false;
    snprintf(pattern, sizeof pattern, "%s/{cwd,fd/*}", process);
    if (glob(pattern, GLOB_BRACE | GLOB_NOSORT, NULL, &links) != 0)
        return false;
    for (size_t i = 0; !has_one && i < links.gl_pathc; i++) {
        ssize_t size = readlink(links.gl_pathv[i], target, sizeof target - 1);
        target[size > 0 ? size : 0] = '\0';
        has_one = is_below(target, folder);
    }
    globfree(&links);
    return has_one;
}

static FILE *open_detail(const char *process, const char *name)
{
    char path[64];
    snprintf(path, sizeof path, "%s/%s", process, name);
    return fopen(path, "re");
}

static bool has_mapping_below(const char *process, const char *folder)
{
    char line[PATH_MAX + 128];
    bool has_one = false;
    FILE *maps = open_detail(process, "maps");
    while (maps && !has_one && fgets(line, sizeof line, maps))
        has_one = is_below(strchr(line, '/'), folder);
    if (maps)
        fclose(maps);
    return has_one;
}

static void list_users(const char *folder, char *list, size_t size)
{
    glob_t processes;
    size_t used = 0;
    if (glob("/proc/[0-9]*", 0, NULL, &processes) != 0)
        return;
    for (size_t i = 0; i < processes.gl_pathc && used < size; i++) {
        const char *process = processes.gl_pathv[i];
        char name[32] = "";
        FILE *file = has_link_below(process, folder) || has_mapping_below(process, folder)
                         ? open_detail(process, "comm")
                         : NULL;
        if (file && fgets(name, sizeof name, file))
            used += (size_t)snprintf(list + used, size - used, "%s%.*s (pid %s)", used ? ", " : "",
                                     (int)strcspn(name, "\n"), name, strrchr(process, '/') + 1);
        if (file)
            fclose(file);
    }
    globfree(&processes);
}

/* Users unmount through libfuse's setuid helper. */
static bool unmount_as_user(char *path)
{
    char *arguments[] = { "fusermount3", "-u", "-q", "--", path, NULL };
    pid_t child;
    int status;
    return posix_spawnp(&child, arguments[0], NULL, NULL, arguments, environ) == 0 &&
           waitpid(child, &status, 0) == child && status == 0;
}

bool server_unmount(const char *mount_point, struct ckptfs_error *error)
{
    char path[PATH_MAX], users[512] = "";
    if (!resolve(mount_point, path) || !is_our_mount(path))
        return server_fail(error, "`findmnt -t fuse.ckptfs` lists those that are.",
                           "%s: is not a ckptfs mount", mount_point);
    if (umount2(path, UMOUNT_NOFOLLOW) == 0)
        return true;
    int cause = errno;
    if (cause == EPERM && unmount_as_user(path))
        return true;
    list_users(path, users, sizeof users);
    if (*users)
        return server_fail(
            error, "A loaded model keeps its file mapped. End them, or leave the folder, and try again.",
            "%s: is in use by %s", path, users);
    return server_fail(error, "Another user's process may be using it, or another user may have mounted it.",
                       "cannot unmount %s: %s", path, strerror(cause));
}
