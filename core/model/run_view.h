/* A run's folder as one model folder per checkpoint, each opened on first use, with `latest` and `best`. */
#pragma once

#include "model/model.h"

struct run_view {
    struct model *run;
    struct ckptfs_options
        options; /* of each checkpoint, with paths that do not depend on the working folder */
    pthread_mutex_t lock;
    struct model **opened; /* under lock; one for each of the root's children */
};

/* Gives `run`, which model_open left without a root, its listing. */
bool run_view_open(struct run_view *view, struct model *run, struct error *error);
void run_view_close(struct run_view *view);

/* The root of the checkpoint that `folder` stands for, or `folder` itself if it is any other. */
const struct node *run_view_enter(struct run_view *view, const struct node *folder, struct error *error);
