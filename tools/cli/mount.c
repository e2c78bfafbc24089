/* The daemon. It forks before it opens anything, so that no thread or device is shared with the parent,
 * which only waits to hear whether the mount is up. */
#include "cli.h"
#include "server.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>
#include <sys/wait.h>
#include <syslog.h>
#include <unistd.h>

struct daemon {
    const struct invocation *invocation;
    struct ckptfs *checkpoint;
    int to_parent; /* -1 in the foreground */
    bool is_detached;
};

/* Whoever ran us may be waiting for the pipes that they gave us to close. */
static void detach(struct daemon *daemon)
{
    int null = open("/dev/null", O_RDWR);
    for (int standard = 0; null >= 0 && standard <= STDERR_FILENO; standard++)
        dup2(null, standard);
    if (null > STDERR_FILENO)
        close(null);
    setsid();
    openlog("ckptfs", LOG_PID, LOG_DAEMON);
    daemon->is_detached = true;
    if (chdir("/") != 0 || write(daemon->to_parent, "", 1) != 1)
        syslog(LOG_WARNING, "cannot leave the terminal: %s", strerror(errno));
    close(daemon->to_parent);
}

static void on_mounted(void *context)
{
    struct daemon *daemon = context;
    report_checkpoint(daemon->checkpoint, daemon->invocation->operands[1]);
    if (daemon->to_parent >= 0)
        detach(daemon);
}

static void on_error(void *context, const struct ckptfs_error *error)
{
    if (((const struct daemon *)context)->is_detached)
        syslog(LOG_ERR, "%s", error->message);
    else
        report_error(error);
}

static int serve(struct invocation *invocation, const char *mount_point, int to_parent)
{
    struct ckptfs_error error;
    char source[PATH_MAX];
    invocation->options.is_served_lazily = true;
    struct daemon daemon = { invocation, ckptfs_open(invocation->operands[0], &invocation->options, &error),
                             to_parent, false };
    if (!daemon.checkpoint)
        return report_error(&error);
    struct server_options options = { .source = realpath(invocation->operands[0], source)
                                                    ? source
                                                    : invocation->operands[0],
                                      .mount_point = mount_point,
                                      .fuse_options = invocation->fuse_options,
                                      .fuse_option_count = invocation->fuse_option_count,
                                      .has_fixed_threads = invocation->options.threads > 0,
                                      .on_mounted = on_mounted,
                                      .on_error = on_error,
                                      .context = &daemon };
    bool is_done = server_run(daemon.checkpoint, &options, &error);
    if (!is_done)
        on_error(&daemon, &error);
    ckptfs_close(daemon.checkpoint);
    return is_done ? CKPTFS_OK : (int)error.status;
}

static int wait_for_daemon(pid_t child, int from_child)
{
    char mounted;
    int status;
    if (read(from_child, &mounted, 1) == 1)
        return CKPTFS_OK;
    if (waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status))
        return WEXITSTATUS(status);
    return report(CKPTFS_FAILED, "the daemon died before it mounted anything");
}

int run_mount(struct invocation *invocation)
{
    const char *given = invocation->operands[1];
    char mount_point[PATH_MAX];
    struct stat status;
    /* A dead mount still answers stat, from the kernel's cache. */
    if (!realpath(given, mount_point) || stat(mount_point, &status) != 0 ||
        (statvfs(mount_point, &(struct statvfs){ 0 }) != 0 && errno == ENOTCONN))
        return report(CKPTFS_FAILED, "cannot mount on %s: %s%s", given, strerror(errno),
                      errno == ENOENT     ? "; make the folder first"
                      : errno == ENOTCONN ? "; clear the dead mount with `ckptfs unmount`"
                                          : "");
    if (!S_ISDIR(status.st_mode))
        return report(CKPTFS_FAILED, "cannot mount on %s: it is not a folder", given);
    if (invocation->is_foreground)
        return serve(invocation, mount_point, -1);

    int ends[2];
    pid_t child = pipe2(ends, O_CLOEXEC) == 0 ? fork() : -1;
    if (child < 0)
        return report(CKPTFS_FAILED, "cannot start the daemon: %s", strerror(errno));
    if (child) {
        close(ends[1]);
        return wait_for_daemon(child, ends[0]);
    }
    /* An inherited descriptor, such as a lock, would otherwise be held for the life of the mount. */
    int to_parent = dup3(ends[1], STDERR_FILENO + 1, O_CLOEXEC) < 0 ? ends[1] : STDERR_FILENO + 1;
    closefrom(to_parent + 1);
    return serve(invocation, mount_point, to_parent);
}
