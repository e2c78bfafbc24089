/* For `ckptfs run`: a child process that keeps a model folder in $TMPDIR, mounted or else exported. */
#pragma once

#include "cli.h"

#include <limits.h>

struct provider {
    pid_t process;       /* 0 until it starts */
    int announcement;    /* gives a byte once the model is readable, or ends if it never will be */
    char home[PATH_MAX]; /* a folder that only this user can enter; empty until it is made */
    char model[PATH_MAX + 16];
};

/* Returns an exit status. Call provider_stop whether or not it succeeds. */
int provider_start(struct provider *provider, struct invocation *invocation);
/* Ends the process and removes all that it made. Returns its exit status, or -1 if a signal ended it. */
int provider_stop(struct provider *provider);
