/* Strided views. A run of a view is cut into boxes, and each box until it is either one contiguous read or
 * dense enough to fetch whole and gather from. */
#include "engine/cpu.h"

#include "catalog/pieces.h"
#include "io/advice.h"

#include <string.h>

struct gather {
    const struct array *source;
    size_t element_bytes;
    unsigned rank;
    const uint64_t *strides; /* in the source */
    struct shape out_strides;
    struct error *error;
};

static inline __attribute__((always_inline)) void copy_stepped(char *out, const char *in, uint64_t count,
                                                               uint64_t stride, size_t size)
{
    for (uint64_t i = 0; i < count; i++)
        memcpy(out + i * size, in + i * stride * size, size);
}

static void copy_box(const struct gather *gather, const struct shape *box, unsigned d, char *out,
                     const char *in)
{
    size_t size = gather->element_bytes;
    uint64_t count = box->dims[d], stride = gather->strides[d];
    if (d + 1 < gather->rank)
        for (uint64_t i = 0; i < count; i++)
            copy_box(gather, box, d + 1, out + i * gather->out_strides.dims[d] * size,
                     in + i * stride * size);
    else if (stride == 1)
        memcpy(out, in, count * size);
    else if (size == 2) /* constant sizes compile to single moves */
        copy_stepped(out, in, count, stride, 2);
    else if (size == 4)
        copy_stepped(out, in, count, stride, 4);
    else
        copy_stepped(out, in, count, stride, size);
}

HOLDS_BLOCK static bool gather_box(const struct gather *gather, const struct shape *box, uint64_t offset,
                                   uint64_t span, char *out)
{
    CPU_BLOCK(block);
    if (!cpu_read(gather->source, offset, span, block, gather->error))
        return false;
    copy_box(gather, box, 0, out, block);
    return true;
}

static bool read_box(const struct gather *gather, const struct shape *box, uint64_t offset, void *out)
{
    unsigned last = gather->rank - 1, widest = gather->rank;
    uint64_t span = 1, run = gather->strides[last] == 1 ? box->dims[last] : 1;
    for (unsigned d = 0; d < gather->rank; d++) {
        span += (box->dims[d] - 1) * gather->strides[d];
        if (box->dims[d] > 1 && (widest == gather->rank || gather->strides[d] > gather->strides[widest]))
            widest = d;
    }
    if (run == shape_count(box))
        return cpu_read(gather->source, offset, run, out, gather->error);

    size_t size = gather->element_bytes;
    uint64_t room = CPU_BLOCK_BYTES / size, stride = gather->strides[widest];
    uint64_t layer_span = span - (box->dims[widest] - 1) * stride;
    bool is_sparse =
        stride > layer_span + READ_THROUGH_BYTES / size || (run * size >= DIRECT_RUN_BYTES && widest != last);
    if (!is_sparse && span <= room)
        return gather_box(gather, box, offset, span, out);

    uint64_t layers = is_sparse || layer_span > room ? 1 : (room - layer_span) / stride + 1;
    struct shape part = *box;
    for (uint64_t done = 0; done < box->dims[widest]; done += layers) {
        part.dims[widest] = min_u64(layers, box->dims[widest] - done);
        if (!read_box(gather, &part, offset + done * stride,
                      (char *)out + done * gather->out_strides.dims[widest] * size))
            return false;
    }
    return true;
}

bool cpu_read_view(const struct array *array, uint64_t first, uint64_t count, void *out, struct error *error)
{
    const struct view_layout *layout = array->view.layout;
    if (!layout)
        return cpu_read(array->view.source, array->view.offset + first, count, out, error);

    struct gather gather = { array->view.source,   dtype_size(array->dtype),      layout->sizes.rank,
                             layout->strides.dims, shape_strides(&layout->sizes), error };
    while (count) {
        struct view_box box = view_next_box(array, first, count);
        uint64_t step = shape_count(&box.sizes);
        if (!read_box(&gather, &box.sizes, box.offset, out))
            return false;
        out = (char *)out + step * gather.element_bytes;
        first += step;
        count -= step;
    }
    return true;
}
