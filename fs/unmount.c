/* Unmounting on request, and naming the processes that prevent it. */
#include "mount_table.h"
#include "server.h"

#include <errno.h>
#include <glob.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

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

bool server_unmount(const char *mount_point, struct ckptfs_error *error)
{
    char path[PATH_MAX], users[512] = "";
    if (!mount_table_resolve(mount_point, path) || !mount_table_is_ours(path))
        return server_fail(error, "`findmnt -t fuse.ckptfs` lists those that are.",
                           "%s: is not a ckptfs mount", mount_point);
    if (mount_table_remove(path, 0))
        return true;
    int cause = errno;
    list_users(path, users, sizeof users);
    if (*users)
        return server_fail(
            error, "A loaded model keeps its file mapped. End them, or leave the folder, and try again.",
            "%s: is in use by %s", path, users);
    return server_fail(error, "Another user's process may be using it, or another user may have mounted it.",
                       "cannot unmount %s: %s", path, strerror(cause));
}
