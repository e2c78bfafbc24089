/* Each node of a recipe is an operation that writes its elements out in full. The GPU's memory is some fifty
 * times faster than the bus that feeds it, so fusing them would gain nothing. */
#include "gpu/plan.h"

#include "catalog/pieces.h"

/* With `out` 0, writes to a temporary. */
static struct gpu_value add(struct batch *batch, struct gpu_op op, uint64_t count, gpu_address out,
                            const struct gpu_value inputs[3])
{
    op.element_bytes = (uint32_t)dtype_size(op.to);
    op.count = (uint32_t)count;
    op.out = out ? out : batch_temporary(batch, count * op.element_bytes);
    return batch_add(batch, op, inputs);
}

/* Notes that a part of `whole` is written when `part` is. */
static void include(struct gpu_value *whole, struct gpu_value part)
{
    whole->stage = (uint32_t)max_u64(whole->stage, part.stage);
}

struct gpu_value plan_upload(struct batch *batch, const struct array *array, uint64_t first, uint64_t count,
                             gpu_address out)
{
    struct gpu_value loaded = batch_load(batch, array, first, count);
    return out ? add(batch, (struct gpu_op){ .kind = GPU_COPY, .to = array->dtype }, count, out,
                     (struct gpu_value[3]){ loaded })
               : loaded;
}

static struct gpu_value plan_map(struct batch *batch, const struct array *array, uint64_t first,
                                 uint64_t count, gpu_address out)
{
    struct gpu_op op = { .kind = array->kind == ARRAY_CAST   ? GPU_CAST
                                 : array->kind == ARRAY_FLIP ? GPU_COPY
                                                             : GPU_PLUS_ONE,
                         .from = array->map.source->dtype,
                         .to = array->dtype,
                         .flipped_bits = array->map.flipped_bits };
    return add(batch, op, count, out,
               (struct gpu_value[3]){ plan_array(batch, array->map.source, first, count, 0) });
}

static const struct array *make_view(struct batch *batch, const struct array *source,
                                     const struct shape *sizes, const struct shape *strides, uint64_t offset)
{
    const struct array *view = array_view(source, sizes, strides, offset, &batch->arena, &batch->ignored);
    batch->use.is_overfull |= !view;
    return view;
}

/* A box is fetched in the order of its source, so in the longest reads and without its gaps, and the GPU
 * permutes it. */
static struct gpu_value plan_box(struct batch *batch, const struct array *view, const struct view_box *box,
                                 gpu_address out)
{
    const uint64_t *strides = view->view.layout->strides.dims;
    unsigned rank = box->sizes.rank, places[MAX_DIMENSIONS] = { 0 };
    struct shape sorted_sizes = { .rank = rank }, sorted_strides = { .rank = rank };
    bool is_permuted = false;
    for (unsigned d = 0; d < rank; d++) {
        for (unsigned other = 0; other < rank; other++) {
            bool is_outer = other < d ? strides[other] >= strides[d] : strides[other] > strides[d];
            places[d] += is_outer;
            is_permuted |= is_outer && other > d && box->sizes.dims[d] > 1 && box->sizes.dims[other] > 1;
        }
        sorted_sizes.dims[places[d]] = box->sizes.dims[d];
        sorted_strides.dims[places[d]] = strides[d];
    }
    const struct array *sorted =
        make_view(batch, view->view.source, &sorted_sizes, &sorted_strides, box->offset);
    if (!sorted)
        return (struct gpu_value){ 0 };
    bool has_gaps = sorted != view->view.source && sorted->kind == ARRAY_VIEW && sorted->view.layout;
    struct gpu_value fetched =
        (has_gaps ? plan_upload : plan_array)(batch, sorted, 0, sorted->count, is_permuted ? 0 : out);
    if (!is_permuted)
        return fetched;
    struct gpu_op op = { .kind = GPU_GATHER, .to = view->dtype, .gather.rank = rank };
    struct shape packed = shape_strides(&sorted_sizes);
    for (unsigned d = 0; d < rank; d++) {
        op.gather.sizes[d] = (uint32_t)box->sizes.dims[d];
        op.gather.strides[d] = (uint32_t)packed.dims[places[d]];
    }
    return add(batch, op, sorted->count, out, (struct gpu_value[3]){ fetched });
}

static struct gpu_value plan_view(struct batch *batch, const struct array *array, uint64_t first,
                                  uint64_t count, gpu_address out)
{
    if (!array->view.layout)
        return plan_array(batch, array->view.source, array->view.offset + first, count, out);
    size_t size = dtype_size(array->dtype);
    struct gpu_value whole = { out, 0 };
    for (uint64_t done = 0, step; done < count; done += step) {
        struct view_box box = view_next_box(array, first + done, count - done);
        if ((step = shape_count(&box.sizes)) == count)
            return plan_box(batch, array, &box, out);
        whole.address = whole.address ? whole.address : batch_temporary(batch, count * size);
        include(&whole, plan_box(batch, array, &box, whole.address + done * size));
    }
    return whole;
}

struct joining {
    struct batch *batch;
    uint64_t count;
    struct gpu_value whole;
};

static bool plan_piece(void *context, const struct concat_piece *piece)
{
    struct joining *joining = context;
    struct batch *batch = joining->batch;
    uint64_t count = piece->rows * piece->width, size = dtype_size(piece->part->dtype);
    if (count == joining->count) {
        joining->whole = plan_array(batch, piece->part, piece->first, count, joining->whole.address);
        return true;
    }
    if (!joining->whole.address)
        joining->whole.address = batch_temporary(batch, joining->count * size);
    gpu_address out = joining->whole.address + piece->at * size;
    struct gpu_value part = plan_array(batch, piece->part, piece->first, count, piece->rows > 1 ? 0 : out);
    struct gpu_op scatter = { .kind = GPU_SCATTER,
                              .to = piece->part->dtype,
                              .scatter = { (uint32_t)piece->width, (uint32_t)piece->pitch } };
    include(&joining->whole,
            piece->rows > 1 ? add(batch, scatter, count, out, (struct gpu_value[3]){ part }) : part);
    return !batch->use.is_overfull;
}

static struct gpu_value plan_concat(struct batch *batch, const struct array *array, uint64_t first,
                                    uint64_t count, gpu_address out)
{
    struct joining joining = { batch, count, { out, 0 } };
    concat_visit(array, first, count, plan_piece, &joining);
    return joining.whole;
}

static struct gpu_value plan_mean(struct batch *batch, const struct array *array, uint64_t first,
                                  uint64_t count, gpu_address out)
{
    size_t terms = array->concat.count, term_bytes = count * sizeof(float);
    if (terms == 1)
        return plan_array(batch, array->concat.parts[0], first, count, out);
    struct gpu_value all = { batch_temporary(batch, terms * term_bytes), 0 };
    for (size_t i = 0; i < terms; i++)
        include(&all, plan_array(batch, array->concat.parts[i], first, count, all.address + i * term_bytes));
    struct gpu_op op = { .kind = GPU_MEAN, .to = DTYPE_F32, .terms = (uint32_t)terms };
    return add(batch, op, count, out, (struct gpu_value[3]){ all });
}

/* A factor as [rows, columns]. Those of a transposed weight trade places, and are transposed themselves. */
static const struct array *orient_factor(struct batch *batch, const struct fold *fold, bool is_left)
{
    const struct low_rank_update *update = &fold->update;
    const struct array *factor = is_left == update->is_transposed ? update->down : update->up;
    uint64_t rows = is_left ? fold->rows : fold->rank, columns = is_left ? fold->rank : fold->columns;
    return update->is_transposed ? make_view(batch, factor, SHAPE(rows, columns), SHAPE(1, rows), 0) : factor;
}

static struct gpu_value plan_right_factor(struct batch *batch, const struct fold *fold)
{
    struct batch_use *use = &batch->use;
    bool is_taken = use->needs_factor;
    use->needs_factor = true;
    if (use->factor_serial == fold->serial)
        return (struct gpu_value){ batch->factor.address, use->factor_stage };
    const struct array *factor = orient_factor(batch, fold, false);
    if (is_taken)
        return plan_array(batch, factor, 0, fold->rank * fold->columns, 0);
    use->factor_serial = 0;
    struct gpu_value kept = plan_array(batch, factor, 0, fold->rank * fold->columns, batch->factor.address);
    use->factor_serial = fold->serial;
    use->factor_stage = kept.stage;
    return kept;
}

static struct gpu_value plan_fold(struct batch *batch, const struct array *array, uint64_t first,
                                  uint64_t count, gpu_address out)
{
    const struct fold *fold = array->fold;
    const struct array *magnitudes = fold->update.magnitudes;
    /* The gains of a transposed weight each need every row of it. */
    if (fold->rank * fold->columns * sizeof(float) > batch->factor.size ||
        (magnitudes && fold->update.is_transposed))
        return plan_upload(batch, array, first, count, out);
    uint64_t row = first / fold->columns, rows = divide_up(first + count, fold->columns) - row;
    struct gpu_op op = { .from = fold->base->dtype,
                         .to = array->dtype,
                         .fold = { (uint32_t)rows, (uint32_t)fold->columns, (uint32_t)fold->rank,
                                   (uint32_t)(first % fold->columns), fold->update.scale } };
    struct gpu_value inputs[3] = { 0 };
    if (magnitudes) {
        struct gpu_op gains = { .kind = GPU_GAINS, .to = DTYPE_F32, .fold = op.fold };
        inputs[0] = plan_array(batch, fold->unscaled, row * fold->columns, rows * fold->columns, 0);
        inputs[1] = plan_array(batch, magnitudes, row, rows, 0);
        inputs[1] = add(batch, gains, rows, 0, inputs);
    } else {
        inputs[0] = plan_array(batch, fold->base, first, count, 0);
        inputs[1] =
            plan_array(batch, orient_factor(batch, fold, true), row * fold->rank, rows * fold->rank, 0);
        inputs[2] = plan_right_factor(batch, fold);
    }
    op.kind = magnitudes ? GPU_SCALE : GPU_FOLD;
    return add(batch, op, count, out, inputs);
}

static struct gpu_value plan_deferred(struct batch *batch, const struct array *array, uint64_t first,
                                      uint64_t count, gpu_address out)
{
    const struct array *found = array->deferred.resolve(array, &batch->ignored);
    /* The load meets the error again, and reports it. */
    return found ? plan_array(batch, found, first, count, out) : plan_upload(batch, array, first, count, out);
}

struct gpu_value plan_array(struct batch *batch, const struct array *array, uint64_t first, uint64_t count,
                            gpu_address out)
{
    if (batch->use.is_overfull)
        return (struct gpu_value){ 0 };
    switch (array->kind) {
    case ARRAY_MEMORY:
    case ARRAY_STORED:
        return plan_upload(batch, array, first, count, out);
    case ARRAY_DEFERRED:
        return plan_deferred(batch, array, first, count, out);
    case ARRAY_VIEW:
        return plan_view(batch, array, first, count, out);
    case ARRAY_CONCAT:
        return plan_concat(batch, array, first, count, out);
    case ARRAY_CAST:
    case ARRAY_PLUS_ONE:
    case ARRAY_FLIP:
        return plan_map(batch, array, first, count, out);
    case ARRAY_MEAN:
        return plan_mean(batch, array, first, count, out);
    case ARRAY_FOLD:
        return plan_fold(batch, array, first, count, out);
    }
    __builtin_unreachable();
}

struct gpu_value plan_for_speed(struct batch *batch, const struct array *array, uint64_t first,
                                uint64_t count, gpu_address out)
{
    struct batch_mark mark = batch_mark(batch);
    struct gpu_value value = plan_array(batch, array, first, count, out);
    bool is_kept = batch->use.is_overfull ||
                   batch->use.input_bytes - mark.use.input_bytes < count * dtype_size(array->dtype);
    for (size_t i = mark.ops; !is_kept && i < batch->ops.count; i++) {
        enum gpu_op_kind kind = batch->ops.items[i].kind;
        is_kept = kind != GPU_COPY && kind != GPU_SCATTER && kind != GPU_CAST;
    }
    if (is_kept)
        return value;
    batch_take_back(batch, &mark);
    return plan_upload(batch, array, first, count, out);
}
