/* One save of one checkpoint, as a mounted run shows it. A folder that is saved again gets a new slot, so a
 * node always stands for the same bytes, and the kernel may cache them for good.
 *
 * A slot shows an outline of its model's tree. The outline is small and stays, so the model itself can be
 * closed while nobody reads it, whatever the kernel still remembers. */
#pragma once

#include "format/run.h"
#include "model/model.h"

/* Its `node.owner` is NULL, which tells it from a model's node. */
struct run_node {
    struct node node;
    struct run_view *view;
    struct run_slot *slot; /* NULL for the run's root and its links */
    const struct run_node *parent;
    mode_t readable;
    struct timespec modified;
};

struct run_slot {
    struct run_node folder; /* its children are frozen once `is_outlined` */
    char *path;
    uint64_t stamp;  /* under the view's `polling` */
    uint64_t digest; /* of its files, or 0 if a file gives it its stamp; frozen once `is_outlined` */
    struct timespec marked_at;
    _Atomic bool is_outlined, is_hidden_outlined, is_opening;
    _Atomic bool is_gone; /* rotated away or saved again; never undone */

    pthread_mutex_t lock; /* guards this group; taken before the view's */
    struct arena arena;
    struct model *model;
    uint64_t sources_stamp;
    double next_check_at;

    _Atomic size_t readers; /* rises only under `lock` */
    _Atomic double used_at; /* 0 while there is nothing to close */

    uint64_t references; /* this and `next` are under the view's lock */
    struct run_slot *next;
};

/* A node that no other in the process shares a number with. `like` gives its view, slot, mode and time. */
struct run_node run_node_make(const char *name, enum node_kind kind, const struct run_node *like);

struct run_slot *run_slot_new(const struct run_checkpoint *checkpoint, const struct run_node *root,
                              struct error *error);
void run_slot_free(struct run_slot *slot);

/* Opens the model if need be, and keeps it open until run_slot_release. Fails, and leaves the slot gone, if
 * its files are no longer those that were outlined. */
bool run_slot_acquire(struct run_slot *slot, const struct ckptfs_options *options, struct error *error);
void run_slot_release(struct run_slot *slot);
/* These two need the slot acquired. The first gives .ckptfs/ its entries; the second finds the model's own
 * node for one of the outline's. */
bool run_slot_outline_hidden(const struct run_node *hidden, struct error *error);
const struct node *run_slot_resolve(const struct run_node *node, struct error *error);
/* Closes the model unless it is in use. Returns whether it is now closed. */
bool run_slot_close(struct run_slot *slot);

/* Opens a checkpoint only to see whether it can be. `step` may be NULL. */
bool run_try_opening(const char *path, const struct ckptfs_options *options, int64_t *step,
                     struct error *error);
