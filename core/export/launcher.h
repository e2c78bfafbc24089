/* Which task of a job this process is, as its launcher's environment says. */
#pragma once

#include "base/error.h"

struct task {
    unsigned rank, count;
    uint64_t job; /* the same for all tasks of a launch. Some launchers give every launch the same. */
};

bool launcher_find_task(struct task *task, struct error *error);
