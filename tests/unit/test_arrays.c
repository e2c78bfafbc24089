/* Views, concatenations and tilings, read by the CPU back end, against index arithmetic on plain memory. */
#include "catalog/tiling.h"
#include "engine/work_item.h"

#include "seeded.h"
#include "unit.h"

enum { ROUNDS = 400, MAX_SIDE = 7 };

/* An array beside the bytes that it must give. */
struct pair {
    const struct array *array;
    const uint8_t *bytes;
};

static uint8_t *allocate(size_t size)
{
    return arena_array(&arena, size + 1, 1, &error);
}

/* Now and then a matrix of several blocks. */
static struct shape random_shape(void)
{
    if (!random_below(16))
        return *SHAPE(200 + random_below(200), 200 + random_below(200));
    struct shape shape = { .rank = 1 + random_below(4) };
    for (unsigned d = 0; d < shape.rank; d++)
        shape.dims[d] = 1 + random_below(MAX_SIDE);
    return shape;
}

static enum dtype random_dtype(void)
{
    static const enum dtype one_of_each_size[] = { DTYPE_U8, DTYPE_BF16, DTYPE_F32, DTYPE_I64 };
    return one_of_each_size[random_below(COUNT_OF(one_of_each_size))];
}

static struct pair random_leaf(enum dtype dtype, struct shape shape)
{
    struct array leaf = {
        .kind = ARRAY_MEMORY, .dtype = dtype, .count = shape_count(&shape), .shape = shape
    };
    uint8_t *bytes = allocate(array_bytes(&leaf));
    for (size_t i = 0; i < array_bytes(&leaf); i++)
        bytes[i] = (uint8_t)random_below(256);
    leaf.memory = bytes;
    return (struct pair){ arena_copy(&arena, &leaf, sizeof leaf, &error), bytes };
}

static struct pair view(struct pair source, const struct shape *shape, const struct shape *strides,
                        uint64_t offset)
{
    size_t width = dtype_size(source.array->dtype), count = shape_count(shape);
    uint8_t *bytes = allocate(count * width);
    for (uint64_t i = 0; i < count; i++) {
        uint64_t from = offset, rest = i;
        for (unsigned d = shape->rank; d--; rest /= shape->dims[d])
            from += rest % shape->dims[d] * strides->dims[d];
        memcpy(bytes + i * width, source.bytes + from * width, width);
    }
    const struct array *array = array_view(source.array, shape, strides, offset, &arena, &error);
    assert_made(array);
    return (struct pair){ array, bytes };
}

static struct pair slice(struct pair source, unsigned dimension, uint64_t start, uint64_t size)
{
    struct shape shape = source.array->shape, strides = shape_strides(&shape);
    shape.dims[dimension] = size;
    struct pair sliced = view(source, &shape, &strides, start * strides.dims[dimension]);
    sliced.array = array_slice(source.array, dimension, start, size, &arena, &error);
    assert_made(sliced.array);
    return sliced;
}

static void swap(uint64_t *dims, unsigned a, unsigned b)
{
    uint64_t first = dims[a];
    dims[a] = dims[b];
    dims[b] = first;
}

/* Transposes, and steps through or repeats along one dimension. */
static struct pair random_view(struct pair source)
{
    struct shape shape = source.array->shape, strides = shape_strides(&shape);
    unsigned a = random_below(shape.rank), b = random_below(shape.rank);
    uint64_t start = random_below(2) * random_below(shape.dims[a]), step = random_below(4),
             offset = start * strides.dims[a];
    shape.dims[a] = step ? divide_up(shape.dims[a] - start, step) : shape.dims[a];
    strides.dims[a] *= step;
    swap(shape.dims, a, b);
    swap(strides.dims, a, b);
    return view(source, &shape, &strides, offset);
}

static struct pair random_concat(struct pair first)
{
    struct shape shape = first.array->shape;
    unsigned dimension = random_below(shape.rank);
    uint64_t rows = 1;
    for (unsigned d = 0; d < dimension; d++)
        rows *= shape.dims[d];
    shape.dims[dimension] = random_below(MAX_SIDE); /* a rank may hold nothing */
    struct pair parts[] = { first, random_leaf(first.array->dtype, shape), slice(first, dimension, 0, 1) };
    const struct array *arrays[] = { parts[0].array, parts[1].array, parts[2].array };
    const struct array *array = array_concat(arrays, COUNT_OF(arrays), dimension, &arena, &error);
    assert_made(array);
    uint8_t *bytes = allocate(array_bytes(array)), *next = bytes;
    for (uint64_t row = 0; row < rows; row++)
        for (size_t i = 0; i < COUNT_OF(parts); i++) {
            size_t row_bytes = array_bytes(arrays[i]) / rows;
            next = mempcpy(next, parts[i].bytes + row * row_bytes, row_bytes);
        }
    return (struct pair){ array, bytes };
}

static void assert_reads(struct pair pair)
{
    enum { GUARD = 0xA5 };
    size_t width = dtype_size(pair.array->dtype);
    uint8_t *out = allocate(array_bytes(pair.array));
    uint64_t first = 0, count = pair.array->count;
    for (int read = 0; read < 8; read++) {
        memset(out, GUARD, count * width + 1);
        assert_made(cpu_read(pair.array, first, count, out, &error));
        assert_int_equal(memcmp(out, pair.bytes + first * width, count * width), 0);
        assert_int_equal(out[count * width], GUARD);
        first = random_below(pair.array->count);
        count = 1 + random_below(pair.array->count - first);
    }
}

TEST(nested_views_and_concatenations_give_the_naive_bytes)
{
    for (int round = 0; round < ROUNDS; round++) {
        struct pair pair = random_leaf(random_dtype(), random_shape());
        for (int level = 0; level < 4; level++) {
            pair = random_below(2) ? random_view(pair) : random_concat(pair);
            assert_reads(pair);
        }
        arena_destroy(&arena);
    }
}

TEST(a_view_cannot_reach_outside_its_source)
{
    const struct array *six = random_leaf(DTYPE_F32, *SHAPE(2, 3)).array;
    assert_refused(array_view(six, SHAPE(2, 3), SHAPE(3, 1), 1, &arena, &error), ERROR_CORRUPT);
    assert_refused(array_view(six, SHAPE(3), SHAPE(UINT64_C(1) << 63), 0, &arena, &error), ERROR_CORRUPT);
    assert_refused(array_range(six, UINT64_MAX, SHAPE(2), &arena, &error), ERROR_CORRUPT);
    assert_refused(array_slice(six, 1, 2, 2, &arena, &error), ERROR_CORRUPT);
    assert_refused(array_slice(six, 2, 0, 1, &arena, &error), ERROR_CORRUPT);
}

TEST(unlike_parts_cannot_be_joined)
{
    const struct array *parts[] = { random_leaf(DTYPE_F32, *SHAPE(3, 2)).array,
                                    random_leaf(DTYPE_F32, *SHAPE(2, 3)).array,
                                    random_leaf(DTYPE_I32, *SHAPE(2, 3)).array };
    assert_refused(array_concat(parts, 2, 0, &arena, &error), ERROR_CORRUPT);
    assert_refused(array_concat(parts + 1, 2, 0, &arena, &error), ERROR_CORRUPT);
}

static void cut_into_boxes(struct pair piece, struct shape corner, unsigned cuts, box_list *boxes)
{
    unsigned dimension = random_below(corner.rank);
    uint64_t size = piece.array->shape.dims[dimension], cut = random_below(size);
    if (!cuts || !cut) {
        assert_made(vector_push(&arena, boxes, ((struct box){ piece.array, corner }), &error));
        return;
    }
    struct shape far_corner = corner;
    far_corner.dims[dimension] += cut;
    cut_into_boxes(slice(piece, dimension, cut, size - cut), far_corner, cuts - 1, boxes);
    cut_into_boxes(slice(piece, dimension, 0, cut), corner, cuts - 1, boxes);
}

static const struct array *tile(const struct array *like, const box_list *boxes, bool has_replicas)
{
    return array_from_boxes(like->dtype, &like->shape, boxes, has_replicas, &arena, &error);
}

TEST(boxes_tile_only_if_they_cover_each_element_once)
{
    for (int round = 0; round < ROUNDS; round++) {
        struct pair whole = random_leaf(random_dtype(), random_shape());
        box_list boxes = { 0 };
        cut_into_boxes(whole, (struct shape){ .rank = whole.array->shape.rank }, 4, &boxes);
        const struct array *tiled = tile(whole.array, &boxes, false);
        assert_made(tiled);
        assert_reads((struct pair){ tiled, whole.bytes });

        size_t chosen = random_below(boxes.count);
        struct box box = boxes.items[chosen];
        boxes.items[chosen].corner.dims[random_below(box.corner.rank)]++;
        assert_null(tile(whole.array, &boxes, true));

        boxes.items[chosen] = boxes.items[--boxes.count];
        assert_null(tile(whole.array, &boxes, true));

        for (int copy = 0; copy < 2; copy++)
            assert_made(vector_push(&arena, &boxes, box, &error));
        assert_refused(tile(whole.array, &boxes, false), ERROR_CORRUPT);
        tiled = tile(whole.array, &boxes, true);
        assert_made(tiled);
        assert_reads((struct pair){ tiled, whole.bytes });
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(nested_views_and_concatenations_give_the_naive_bytes),
        cmocka_unit_test(a_view_cannot_reach_outside_its_source),
        cmocka_unit_test(unlike_parts_cannot_be_joined),
        cmocka_unit_test(boxes_tile_only_if_they_cover_each_element_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
