/* What a conversion does to the values as they are saved: join, cut, unstack, transpose and permute. */
#pragma once

#include "catalog/array.h"

#include <cJSON.h>

/* A live tensor on the way in, and a saved one on the way out. */
struct piece {
    const struct array *values;
    size_t target;   /* which of the rule's replacements names it */
    uint64_t number; /* what the `*` there stands for */
};

typedef VECTOR(struct piece) piece_list;

struct step_context {
    const cJSON *config;
    size_t targets;
    struct arena *arena;
    struct error *error;
};

/* `pieces` starts with one for each of the rule's patterns. */
bool steps_run(const char *steps, piece_list *pieces, const struct step_context *context);
