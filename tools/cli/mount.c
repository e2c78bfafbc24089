/* The daemon. It forks before it opens anything, so that no thread or device is shared with the parent,
 * which only waits to hear whether the mount is up. */
#include "cli.h"
#include "descriptors.h"
#include "guard.h"
#include "mount_table.h"
#include "server.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <syslog.h>
#include <time.h>
#include <unistd.h>

struct daemon {
    const struct invocation *invocation;
    struct ckptfs *checkpoint;
    int to_parent; /* -1 in the foreground */
    bool is_detached;

    pthread_mutex_t lock; /* guards the rest */
    struct ckptfs_error last_logged;
    time_t logged_at;
};

/* Whoever ran us may be waiting for the pipes that they gave us to close. A file stays, as the log of a
 * machine that has no syslog. */
static void detach(struct daemon *daemon)
{
    struct stat log;
    int null = open("/dev/null", O_RDWR);
    int last = fstat(STDERR_FILENO, &log) == 0 && S_ISREG(log.st_mode) ? STDOUT_FILENO : STDERR_FILENO;
    for (int standard = 0; null >= 0 && standard <= last; standard++)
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

/* The kernel tries a failed read again page by page, so a repeat is logged once a second at most. */
static void on_error(void *context, const struct ckptfs_error *error)
{
    struct daemon *daemon = context;
    pthread_mutex_lock(&daemon->lock);
    time_t now = time(NULL);
    if (now != daemon->logged_at || strcmp(error->message, daemon->last_logged.message) != 0) {
        daemon->last_logged = *error;
        daemon->logged_at = now;
        if (daemon->is_detached)
            syslog(LOG_ERR, "%s", error->message);
        report_error(error);
    }
    pthread_mutex_unlock(&daemon->lock);
}

static int serve(struct invocation *invocation, const char *mount_point, int to_parent)
{
    struct ckptfs_error error;
    char source[PATH_MAX];
    invocation->options.is_served_lazily = true;
    struct daemon daemon = { .invocation = invocation,
                             .checkpoint = ckptfs_open(invocation->operands[0], &invocation->options, &error),
                             .to_parent = to_parent,
                             .lock = PTHREAD_MUTEX_INITIALIZER };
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

static int serve_guarded(struct invocation *invocation, const char *mount_point, int to_parent)
{
    struct guard guard;
    if (!guard_start(&guard, mount_point))
        return report(CKPTFS_FAILED, "cannot start the daemon: %s", strerror(errno));
    int status = serve(invocation, mount_point, to_parent);
    guard_dismiss(&guard);
    return status;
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

static int prepare_mount_point(const char *given, char path[PATH_MAX])
{
    struct stat status;
    bool is_resolved = mount_table_resolve(given, path);
    if (is_resolved)
        guard_clear_leftover(path);
    if (is_resolved && mount_table_is_ours(path))
        return report(CKPTFS_FAILED,
                      "cannot mount on %s: it is a ckptfs mount already; `ckptfs unmount` it first", given);
    if (!is_resolved || stat(path, &status) != 0)
        return report(CKPTFS_FAILED, "cannot mount on %s: %s%s", given, strerror(errno),
                      errno == ENOENT ? "; make the folder first" : "");
    return S_ISDIR(status.st_mode) ? CKPTFS_OK
                                   : report(CKPTFS_FAILED, "cannot mount on %s: it is not a folder", given);
}

int run_mount(struct invocation *invocation)
{
    char mount_point[PATH_MAX];
    int status = prepare_mount_point(invocation->operands[1], mount_point);
    if (status != CKPTFS_OK)
        return status;
    if (invocation->is_foreground)
        return serve_guarded(invocation, mount_point, -1);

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
    descriptors_close_from(to_parent + 1);
    return serve_guarded(invocation, mount_point, to_parent);
}
