/* What each process is reading of a run, so that the shards of one load never come from two saves. Every
 * function needs the view's lock. */
#pragma once

#include "model/run_slot.h"

enum run_link { RUN_LATEST, RUN_BEST, RUN_LINK_COUNT };

/* One process's use of one slot, to which it holds a reference. */
struct run_hold;

struct run_holds {
    struct run_hold *first;
};

/* Where `link` leads for a process: to `current`, unless the process is still reading where it led before.
 * NULL if memory runs out. */
struct run_slot *run_holds_follow(struct run_holds *holds, pid_t process, enum run_link link,
                                  struct run_slot *current);

/* Records an opened file. Refuses a shard whose fellows the process took from an earlier save. */
struct run_hold *run_holds_open(struct run_holds *holds, pid_t process, const struct run_node *file,
                                struct error *error);
void run_hold_close(struct run_hold *hold, const struct run_node *file);

void run_holds_expire(struct run_holds *holds);
void run_holds_destroy(struct run_holds *holds);
