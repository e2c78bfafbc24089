/* What the public interface is made of, for the files that implement it. */
#pragma once

#include "model/run_view.h"

struct ckptfs {
    struct ckptfs_options options;
    struct model model;
    struct run_view run;
    _Atomic bool is_interrupted;
};

/* Zeroed memory for the caller to free. */
void *handle_allocate(size_t size, struct ckptfs_error *error);
/* Returns false. */
bool handle_publish(const struct error *error, struct ckptfs_error *published);
/* Text for the caller to free. If `json` is NULL, publishes `error` instead. */
char *handle_publish_json(const cJSON *json, struct error *error, struct ckptfs_error *published);
