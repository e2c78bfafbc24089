/* Writes a virtual folder to disk, and checks the checksums of what it is made from. */
#pragma once

#include "ckptfs.h"
#include "engine/engine.h"

struct export_job {
    const struct engine *engine;
    const struct node *root;
    const struct ckptfs_options *options;
    text_list sources;                 /* the checkpoint's folders, or its lone file */
    VECTOR(const struct file *) files; /* all that were opened, sorted by export_compare_files */
    mode_t readable;
    bool has_step_counts; /* which opening took from tensors of one element */
    const _Atomic bool *is_interrupted;
};

/* By path, for qsort. */
int export_compare_files(const void *a, const void *b);

bool export_folder(const struct export_job *job, const char *target, struct error *error);
/* As one task of a launcher's. */
bool export_share(const struct export_job *job, const char *target, bool *is_complete, struct error *error);
