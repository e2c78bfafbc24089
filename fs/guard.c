#include "guard.h"

#include "descriptors.h"
#include "mount_table.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static void clear_if_dead(const char *mount_point)
{
    if (mount_table_is_dead(mount_point))
        mount_table_remove(mount_point, MNT_DETACH);
}

/* Whoever kills the daemon by its name or its arguments must miss the guard. */
static void take_own_name(void)
{
    static const char name[] = "unmount-guard";
    size_t size = 0;
    FILE *arguments = fopen("/proc/self/cmdline", "re");
    prctl(PR_SET_NAME, name);
    if (!arguments)
        return;
    while (getc(arguments) != EOF)
        size++;
    fclose(arguments);
    strncpy(program_invocation_name, name, size); /* they lie end to end, and this clears the rest */
}

static _Noreturn void stand_guard(const char *mount_point, int lifeline)
{
    sigset_t all;
    char dismissal;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    setsid();
    take_own_name();
    /* It must keep no pipe, lock or folder of the caller's in use. */
    dup2(lifeline, STDIN_FILENO);
    descriptors_close_from(STDOUT_FILENO);
    dup2(open("/dev/null", O_WRONLY), STDERR_FILENO);
    if (chdir("/") == 0 && read(STDIN_FILENO, &dismissal, 1) == 0)
        clear_if_dead(mount_point);
    _exit(0);
}

bool guard_start(struct guard *guard, const char *mount_point)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0 || (guard->process = fork()) < 0)
        return false;
    if (!guard->process)
        stand_guard(mount_point, ends[0]);
    close(ends[0]);
    guard->lifeline = ends[1];
    return true;
}

void guard_dismiss(const struct guard *guard)
{
    send(guard->lifeline, "", 1, MSG_NOSIGNAL);
    close(guard->lifeline);
    waitpid(guard->process, NULL, 0);
}

/* A guard that is alive gets time to do it, or else it could remove the mount that comes next. */
void guard_clear_leftover(const char *mount_point)
{
    enum { MOST_PAUSES = 100, PAUSE_MICROSECONDS = 10000 };
    for (int pauses = 0; pauses < MOST_PAUSES && mount_table_is_dead(mount_point); pauses++)
        usleep(PAUSE_MICROSECONDS);
    clear_if_dead(mount_point);
}
