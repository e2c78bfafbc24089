/* A run's folder as one model folder per checkpoint, each opened on first use, with `latest` and `best`. It
 * follows the run by polling when it is asked, since network filesystems announce nothing. */
#pragma once

#include "model/run_holds.h"

/* The whole checkpoints at one poll. Each is a reference to its slot. */
struct run_listing {
    struct arena arena;
    VECTOR(struct run_slot *) slots;
    struct map by_name;
    struct run_slot *targets[RUN_LINK_COUNT];
};

/* Locks are taken in this order: `polling`, a slot's, `lock`. */
struct run_view {
    const char *path; /* NULL unless the view is open */
    struct ckptfs_options
        options; /* of each checkpoint, with paths that do not depend on the working folder */
    struct run_node root, links[RUN_LINK_COUNT];

    pthread_mutex_t polling; /* guards this group */
    double next_poll_at;
    cJSON *state; /* the latest checkpoint's trainer_state.json, or NULL */
    uint64_t state_stamp;

    pthread_mutex_t lock;       /* guards the rest */
    struct run_listing listing; /* changed under both locks, so either is enough to read it */
    struct run_slot *slots;     /* listed or not */
    struct run_holds holds;
    pthread_t janitor;
    pthread_cond_t wakes_janitor;
    bool has_janitor, is_closing;
};

/* An open file of a run. It keeps its checkpoint open. */
struct run_reader {
    const struct run_node *file;
    struct run_hold *hold;
};

/* Takes a `run` that model_open left without a root. `view` must not move afterwards. */
bool run_view_open(struct run_view *view, struct model *run, struct error *error);
void run_view_close(struct run_view *view);

/* Brings the root up to date, or outlines a checkpoint. */
bool run_view_enter(const struct run_node *folder, struct error *error);
/* The result stays valid until run_view_forget. */
const struct run_node *run_view_lookup(const struct run_node *folder, const char *name);
void run_view_forget(const struct run_node *node, uint64_t lookups);
void run_view_list(struct run_view *view, void (*visit)(void *context, const struct node *entry),
                   void *context);
/* With `process` NULL, where the link leads now, and without holding it there. */
bool run_view_read_link(const struct run_node *link, const pid_t *process, char *target, size_t size);

/* Gives the model's own node to read. */
const struct node *run_reader_open(struct run_reader *reader, const struct run_node *file, pid_t process,
                                   struct error *error);
void run_reader_close(struct run_reader *reader);

/* run_poll.c. Unless `is_urgent`, it does nothing soon after another. A failure leaves the listing as it was.
 */
bool run_poll(struct run_view *view, bool is_urgent, struct error *error);

/* run_janitor.c: a thread that closes idle checkpoints and frees those that are gone. */
void run_janitor_wake(struct run_view *view);
void run_janitor_stop(struct run_view *view);

/* run_describe.c. Adds the list of a run's checkpoints, for which it opens each. */
bool run_describe(cJSON *info, const struct folder *run, const struct ckptfs_options *options,
                  struct error *error);
