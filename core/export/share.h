/* The part of a virtual folder that one task writes. A lone export is the only task. */
#pragma once

#include "check/checksums.h"
#include "export/export.h"

struct share_entry {
    const struct node *node;
    const char *path;    /* from the top of the folder */
    uint64_t start, end; /* the task's bytes of a file */
    bool is_touched;     /* by this task, which an empty file is too */
};

struct share {
    const struct export_job *job;
    const char *target;                 /* for messages */
    VECTOR(struct share_entry) entries; /* all that is exported, each folder before its contents */
    uint64_t bytes;
};

bool share_plan(struct share *share, unsigned rank, unsigned tasks, struct arena *arena, struct error *error);
/* Writes and flushes the share below `folder`, and shows `checksums` what it reads. */
bool share_write(const struct share *share, int folder, struct checksums *checksums, struct error *error);
/* Whether `folder` has the entries and no others, with the share's bytes. */
bool share_compare(const struct share *share, int folder, bool *is_same, struct error *error);
