/* Why a mount was refused, and what to do. libfuse gives no cause. */
#include "server.h"

#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#define WITHOUT_FUSE "\n`ckptfs export` and `ckptfs run` work without FUSE."

static bool check_device(const char *mount_point, struct ckptfs_error *error)
{
    int device = open("/dev/fuse", O_RDWR | O_CLOEXEC);
    if (device >= 0)
        return close(device) == 0;
    if (errno == EACCES)
        return server_fail(error, "Ask for its usual mode: `sudo chmod 666 /dev/fuse`." WITHOUT_FUSE,
                           "cannot mount on %s: this user may not open /dev/fuse", mount_point);
    return server_fail(
        error,
        "Run `sudo modprobe fuse`; in Docker, give --device /dev/fuse --cap-add SYS_ADMIN." WITHOUT_FUSE,
        "cannot mount on %s: this machine has no /dev/fuse that works", mount_point);
}

static bool has_helper(void)
{
    char *arguments[] = { "fusermount3", "--version", NULL };
    posix_spawn_file_actions_t actions;
    pid_t child;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    bool is_found = posix_spawnp(&child, arguments[0], &actions, NULL, arguments, environ) == 0;
    if (is_found)
        waitpid(child, NULL, 0);
    posix_spawn_file_actions_destroy(&actions);
    return is_found;
}

bool server_explain_refusal(const char *mount_point, struct ckptfs_error *error)
{
    if (!check_device(mount_point, error))
        return false;
    if (!has_helper())
        return server_fail(error, "Install the fuse3 package." WITHOUT_FUSE,
                           "cannot mount on %s: that takes fusermount3, which is not installed", mount_point);
    if (access(mount_point, W_OK) != 0)
        return server_fail(error, "Mount on a folder of your own.",
                           "cannot mount on %s: this user may not write to it", mount_point);
    return server_fail(error,
                       "In Docker, give --cap-add SYS_ADMIN --security-opt apparmor=unconfined. "
                       "A user's -o allow_other needs user_allow_other in /etc/fuse.conf." WITHOUT_FUSE,
                       "cannot mount on %s: the system does not allow it", mount_point);
}
