/* A folder that appears whole or not at all: it is filled under a hidden name beside its target, flushed,
 * and renamed. No name is used twice, so a writer whose folder was cleared away can publish nothing. */
#pragma once

#include "base/arena.h"

#include <sys/stat.h>

struct staging {
    struct arena *arena;
    const char *target, *above;
    const char *prefix; /* of every hidden name that belongs to this target */
    mode_t mode;
    bool replaces_folder; /* an empty one */
    int parent;           /* open on `above`, or -1 */
    const char *name;     /* of our own hidden folder, or NULL if there is none to remove */
    int folder;           /* open on it and locked, or -1 */
    uid_t owner;          /* whom this filesystem shows as the owner of what we make */
};

#define STAGING_NONE ((struct staging){ .parent = -1, .folder = -1 })

/* Resolves `target`, and changes nothing. */
bool staging_plan(struct staging *staging, const char *target, mode_t readable, struct arena *arena,
                  struct error *error);
/* Whether the target is a folder with something in it. */
bool staging_is_taken(const struct staging *staging);
/* Fails unless the target is absent or an empty folder. */
bool staging_check_target(const struct staging *staging, struct error *error);
/* The prefix, `kind` and a random number. */
const char *staging_new_name(const struct staging *staging, const char *kind, struct error *error);
bool staging_begin(struct staging *staging, const char *kind, struct error *error);
/* Makes a flushed folder the target. */
bool staging_publish(const struct staging *staging, int holder, const char *name, struct error *error);
/* Removes our own folder, if it is still hidden. */
void staging_close(struct staging *staging);

mode_t staging_folder_mode(mode_t readable);
/* Flushes a folder's entries. Leaves the cause of a failure in errno. */
bool staging_flush(int holder, const char *name);
/* Reports errno, of writing `name` in the target or else the target. Returns false. */
bool staging_failed(const char *target, const char *name, struct error *error);
