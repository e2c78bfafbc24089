/* The coverage check: joins boxes into one array, if they cover it exactly once. */
#pragma once

#include "catalog/array.h"

struct box {
    const struct array *values;
    struct shape corner;
};

typedef VECTOR(struct box) box_list;

/* Empty boxes are ignored. With `has_replicas`, so is a box that repeats an earlier one's place. A gap is
 * ERROR_INCOMPLETE. */
const struct array *array_from_boxes(enum dtype dtype, const struct shape *shape, const box_list *boxes,
                                     bool has_replicas, struct arena *arena, struct error *error);
