/* How every back end cuts a run of a strided view or of a concatenation into regular pieces. */
#pragma once

#include "catalog/array.h"

struct view_box {
    struct shape sizes; /* to go with the view's strides */
    uint64_t offset;    /* in the source */
};

/* The largest box that starts at `first` and ends within the run. The view must have a layout. */
struct view_box view_next_box(const struct array *view, uint64_t first, uint64_t count);

/* Consecutive elements of one part, which lie in the run as `rows` of `width`, `pitch` apart from `at` on. */
struct concat_piece {
    const struct array *part;
    uint64_t first, rows, width, at, pitch;
};

typedef bool concat_visitor(void *context, const struct concat_piece *piece);
/* Stops when `visit` returns false. No piece is empty. */
bool concat_visit(const struct array *concat, uint64_t first, uint64_t count, concat_visitor *visit,
                  void *context);
