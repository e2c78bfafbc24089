/* Every sharding scheme cuts straight through a tensor, then cuts the slabs again. So finding those cuts
 * both proves the cover and yields nested concatenations, in which a read finds its piece by bisection. */
#include "catalog/tiling.h"

#include <stdlib.h>

enum { MAX_NESTED_CUTS = 12 };

struct tiler {
    bool has_replicas;
    struct arena *arena, scratch;
    struct error *error;
};

struct region {
    struct shape corner, sizes;
    const struct box **boxes;
    size_t count;
};

static int compare_starts(const void *a, const void *b, void *dimension)
{
    const struct box *x = *(const struct box *const *)a, *y = *(const struct box *const *)b;
    uint64_t x_start = x->corner.dims[*(unsigned *)dimension],
             y_start = y->corner.dims[*(unsigned *)dimension];
    return x_start != y_start ? (x_start < y_start ? -1 : 1) : (x > y) - (x < y);
}

static void sort_boxes(const struct region *region, unsigned dimension)
{
    size_t sorted = 1;
    while (sorted < region->count &&
           compare_starts(&region->boxes[sorted - 1], &region->boxes[sorted], &dimension) < 0)
        sorted++;
    if (sorted < region->count)
        qsort_r(region->boxes, region->count, sizeof *region->boxes, compare_starts, &dimension);
}

static const struct array *gap(struct tiler *tiler, struct shape corner, unsigned dimension,
                               uint64_t position)
{
    corner.dims[dimension] = position;
    return error_null(tiler->error, ERROR_INCOMPLETE, "no piece holds its elements from %s",
                      shape_text(&corner).text);
}

/* Takes the boxes from `first` on that no straight cut along `dimension` separates. */
static struct region take_slab(const struct region *region, size_t first, unsigned dimension)
{
    struct region slab = { region->corner, region->sizes, region->boxes + first, 0 };
    uint64_t start = slab.boxes[0]->corner.dims[dimension], end = start + 1;
    for (; first + slab.count < region->count && slab.boxes[slab.count]->corner.dims[dimension] < end;
         slab.count++) {
        const struct box *box = slab.boxes[slab.count];
        end = max_u64(end, box->corner.dims[dimension] + box->values->shape.dims[dimension]);
    }
    slab.corner.dims[dimension] = start;
    slab.sizes.dims[dimension] = end - start;
    return slab;
}

static const struct array *tile(struct tiler *tiler, const struct region *region, unsigned depth);

static const struct array *join_slabs(struct tiler *tiler, const struct region *region, unsigned dimension,
                                      unsigned depth)
{
    array_list parts = { 0 };
    uint64_t position = region->corner.dims[dimension], end = position + region->sizes.dims[dimension];
    for (size_t first = 0; first < region->count;) {
        struct region slab = take_slab(region, first, dimension);
        if (slab.corner.dims[dimension] != position)
            return gap(tiler, region->corner, dimension, position);
        const struct array *part = tile(tiler, &slab, depth + 1);
        if (!part || !vector_push(&tiler->scratch, &parts, part, tiler->error))
            return NULL;
        position += slab.sizes.dims[dimension];
        first += slab.count;
    }
    if (position != end)
        return gap(tiler, region->corner, dimension, position);
    return array_concat(parts.items, parts.count, dimension, tiler->arena, tiler->error);
}

static const struct array *tile(struct tiler *tiler, const struct region *region, unsigned depth)
{
    if (region->count == 1 && shape_equals(&region->boxes[0]->values->shape, &region->sizes))
        return region->boxes[0]->values;
    for (unsigned d = 0; d < region->sizes.rank && depth < MAX_NESTED_CUTS; d++) {
        sort_boxes(region, d);
        if (take_slab(region, 0, d).sizes.dims[d] != region->sizes.dims[d])
            return join_slabs(tiler, region, d, depth);
    }
    for (size_t i = 0; i < region->count; i++)
        if (!shape_equals(&region->boxes[i]->values->shape, &region->sizes) || (i && !tiler->has_replicas))
            return error_null(tiler->error, ERROR_CORRUPT, "its pieces overlap or interlock at %s",
                              shape_text(&region->corner).text);
    return region->boxes[0]->values;
}

static bool check_box(const struct box *box, enum dtype dtype, const struct shape *shape, struct error *error)
{
    const struct shape *sizes = &box->values->shape;
    bool fits = box->values->dtype == dtype && sizes->rank == shape->rank && box->corner.rank == shape->rank;
    for (unsigned d = 0; fits && d < shape->rank; d++)
        fits = box->corner.dims[d] + sizes->dims[d] <= shape->dims[d];
    return fits ||
           error_set(error, ERROR_CORRUPT, "a piece of %s %s at %s does not fit in %s %s",
                     dtype_name(box->values->dtype, SPELLING_USER), shape_text(sizes).text,
                     shape_text(&box->corner).text, dtype_name(dtype, SPELLING_USER), shape_text(shape).text);
}

static const struct array *tile_whole(struct tiler *tiler, enum dtype dtype, const struct shape *shape,
                                      const box_list *boxes)
{
    struct region whole = { .corner.rank = shape->rank, .sizes = *shape };
    if (!(whole.boxes = arena_array(&tiler->scratch, boxes->count, sizeof *whole.boxes, tiler->error)))
        return NULL;
    vector_each (box, boxes) {
        if (!box->values->count)
            continue;
        if (!check_box(box, dtype, shape, tiler->error))
            return NULL;
        whole.boxes[whole.count++] = box;
    }
    if (whole.count)
        return tile(tiler, &whole, 0);
    if (shape_count(shape))
        return gap(tiler, whole.corner, 0, 0);
    return array_range(array_blob(&(struct blob){ 0 }, dtype, tiler->arena, tiler->error), 0, shape,
                       tiler->arena, tiler->error);
}

const struct array *array_from_boxes(enum dtype dtype, const struct shape *shape, const box_list *boxes,
                                     bool has_replicas, struct arena *arena, struct error *error)
{
    struct tiler tiler = { .has_replicas = has_replicas, .arena = arena, .error = error };
    const struct array *array = tile_whole(&tiler, dtype, shape, boxes);
    arena_destroy(&tiler.scratch);
    return array;
}
