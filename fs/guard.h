/* A small process that clears the mount if the daemon is killed. libfuse's auto_unmount would make root need
 * fusermount3, and in libfuse 3.14 it clears a user's mount only with allow_other. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

struct guard {
    pid_t process;
    int lifeline; /* which it sees close */
};

/* Forks, so call it before anything is opened and any thread is started. Sets errno. */
bool guard_start(struct guard *guard, const char *mount_point);
void guard_dismiss(const struct guard *guard);

/* Clears a dead mount whose guard was killed too. */
void guard_clear_leftover(const char *mount_point);
