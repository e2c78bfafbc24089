#include "catalog/pieces.h"

#include "base/search.h"

struct view_box view_next_box(const struct array *view, uint64_t first, uint64_t count)
{
    const struct view_layout *layout = view->view.layout;
    struct view_box box = { layout->sizes, view->view.offset };
    uint64_t inner = view->count;
    for (unsigned d = 0; d < box.sizes.rank; d++) {
        inner /= box.sizes.dims[d];
        uint64_t index = first / inner % box.sizes.dims[d];
        box.offset += index * layout->strides.dims[d];
        bool starts_here = first % inner == 0 && count >= inner;
        box.sizes.dims[d] = starts_here ? min_u64(count / inner, box.sizes.dims[d] - index) : 1;
        if (starts_here)
            break;
    }
    return box;
}

/* A concatenation is rows, each made of one run from every part. Joined along dimension 0, it is one row. */
bool concat_visit(const struct array *concat, uint64_t first, uint64_t count, concat_visitor *visit,
                  void *context)
{
    const uint64_t *ends = concat->concat.ends;
    uint64_t pitch = ends[concat->concat.count - 1];
    for (uint64_t done = 0; done < count;) {
        uint64_t row = (first + done) / pitch, from = (first + done) % pitch;
        uint64_t rows = from ? 1 : max_u64((count - done) / pitch, 1),
                 to = min_u64(from + count - done, pitch);
        size_t i = find_end_after(ends, concat->concat.count, from);
        for (uint64_t column = from; column < to; column = ends[i++]) {
            uint64_t start = i ? ends[i - 1] : 0;
            struct concat_piece piece = { .part = concat->concat.parts[i],
                                          .first = row * (ends[i] - start) + column - start,
                                          .rows = rows,
                                          .width = min_u64(ends[i], to) - column,
                                          .at = done + column - from,
                                          .pitch = pitch };
            if (piece.width && !visit(context, &piece))
                return false;
        }
        done += rows * (to - from);
    }
    return true;
}
