/* Writes a virtual folder to disk. */
#pragma once

#include "engine/engine.h"

struct export_job {
    const struct engine *engine;
    const struct node *root;
    const char *checkpoint; /* a folder that must not be written into, or NULL */
    mode_t readable;
    const _Atomic bool *is_interrupted;
};

bool export_folder(const struct export_job *job, const char *target, struct error *error);
