/* A folder that appears whole or not at all: it is filled under a hidden name beside its target, flushed,
 * and renamed. What a killed writer left there is cleared by the next. */
#pragma once

#include "base/arena.h"

#include <sys/stat.h>

struct staging {
    const char *target, *path;
    int folder; /* open on `path` and locked against other writers, or -1 */
};

/* Resolves `target`, which must be absent or an empty folder. Changes nothing. */
bool staging_plan(struct staging *staging, const char *target, struct arena *arena, struct error *error);
bool staging_begin(struct staging *staging, struct error *error);
bool staging_commit(struct staging *staging, mode_t mode, struct error *error);
/* Removes what was not committed. */
void staging_close(struct staging *staging);
