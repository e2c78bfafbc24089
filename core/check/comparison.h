/* The parts of diff. */
#pragma once

#include "check/change.h"
#include "model/model.h"

/* The tensors of one name. One of the arrays may be NULL. */
struct pair {
    const char *name;
    const struct array *first, *second;
    bool is_measured; /* both are there, and their values correspond */
    struct change change;
};

typedef VECTOR(struct pair) pair_list;

/* diff_report.c. `pairs` come in the first model's order, and are left sorted. */
bool diff_report(pair_list *pairs, cJSON *report, struct error *error);
