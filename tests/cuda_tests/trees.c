#include "trees.h"

#include "../unit/seeded.h"
#include "check.h"
#include "engine/element.h"
#include "engine/work_item.h"

#include <sys/mman.h>
#include <unistd.h>

struct arena trees_arena;
struct error trees_error;

static struct file file = { .path = "leaves", .descriptor = -1 };

static const struct array *made(const struct array *array)
{
    CHECK_DONE(array, &trees_error);
    return array;
}

void trees_clear(void)
{
    arena_destroy(&trees_arena);
    file.size = 0;
}

void *trees_allocate(size_t size)
{
    void *memory = arena_array(&trees_arena, size + 1, 1, &trees_error);
    CHECK(memory);
    return memory;
}

uint64_t trees_random_below(uint64_t limit)
{
    return random_below(limit);
}

const struct array *trees_stored(enum dtype dtype, const struct shape *shape, const void *bytes)
{
    if (file.descriptor < 0)
        file.descriptor = memfd_create(file.path, 0);
    struct blob blob = { .file = &file, .offset = file.size, .size = shape_count(shape) * dtype_size(dtype) };
    CHECK(pwrite(file.descriptor, bytes, blob.size, (off_t)blob.offset) == (ssize_t)blob.size);
    file.size += blob.size;
    return made(array_range(array_blob(&blob, dtype, IN_TREES), 0, shape, IN_TREES));
}

static uint32_t random_number(enum dtype dtype, bool has_specials)
{
    static const uint32_t specials[] = { 0,          0x80000000, 0x7F800000, 0xFF800000,
                                         0x7FC00000, 0xFFA12345, 0x7F812000, 1,
                                         0x807FFFFF, 0x00800000, 0x33800000, 0x477FE000 };
    uint32_t bits = element_bits(((float)random_below(1 << 24) - (1 << 23)) / (1 << 23));
    if (has_specials && !random_below(24))
        bits = specials[random_below(COUNT_OF(specials))];
    return dtype == DTYPE_BF16 ? bits >> 16 : element_convert(dtype, DTYPE_F32, bits);
}

static void *random_bytes(enum dtype dtype, uint64_t count, bool has_specials)
{
    size_t size = dtype_size(dtype);
    char *bytes = trees_allocate(count * size);
    for (uint64_t i = 0; i < count; i++) {
        uint64_t bits = dtype_is_castable(dtype) ? random_number(dtype, has_specials)
                                                 : random_below(UINT32_MAX) * 0x100000001B3;
        memcpy(bytes + i * size, &bits, size);
    }
    return bytes;
}

const struct array *trees_leaf(enum dtype dtype, const struct shape *shape, bool has_specials)
{
    return trees_stored(dtype, shape, random_bytes(dtype, shape_count(shape), has_specials));
}

static enum dtype random_castable(void)
{
    return (enum dtype[]){ DTYPE_F32, DTYPE_BF16, DTYPE_F16 }[random_below(3)];
}

const struct array *trees_fold(const struct array *base, uint64_t rank, bool is_transposed,
                               bool has_magnitudes)
{
    uint64_t rows = base->shape.dims[0], columns = base->count / rows;
    uint64_t inputs = is_transposed ? rows : columns, outputs = is_transposed ? columns : rows;
    bool has_specials = !random_below(6);
    struct low_rank_update update = { .scale = 0.3F, .is_transposed = is_transposed };
    update.down = trees_leaf(random_castable(), SHAPE(rank, inputs), has_specials);
    update.up = trees_leaf(random_castable(), SHAPE(outputs, rank), has_specials);
    update.magnitudes = has_magnitudes ? trees_leaf(random_castable(), SHAPE(outputs), has_specials) : NULL;
    return made(array_fold(base, &update, IN_TREES));
}

static const struct array *random_tree(enum dtype dtype, struct shape shape, unsigned depth);

static const struct array *resolve(const struct array *deferred, struct error *error)
{
    (void)error;
    return deferred->deferred.context;
}

static const struct array *random_leaf(enum dtype dtype, const struct shape *shape)
{
    const struct array *leaf = trees_leaf(dtype, shape, !random_below(3));
    struct array copy = *leaf;
    switch (random_below(6)) {
    case 0:
        copy.kind = ARRAY_MEMORY;
        copy.memory = trees_expected(leaf);
        return arena_copy(&trees_arena, &copy, sizeof copy, &trees_error);
    case 1:
        return array_deferred(dtype, shape, resolve, (void *)leaf, IN_TREES);
    case 2:
        copy.kind = ARRAY_FLIP;
        copy.map.source = leaf;
        copy.map.flipped_bits = UINT64_C(1) << (8 * dtype_size(dtype) - 1);
        return arena_copy(&trees_arena, &copy, sizeof copy, &trees_error);
    default:
        return leaf;
    }
}

/* The source has the same dimensions in another order, some of them longer, and one perhaps repeated. */
static const struct array *random_view(enum dtype dtype, const struct shape *shape, unsigned depth)
{
    unsigned rank = shape->rank, places[MAX_DIMENSIONS];
    struct shape outer = { .rank = rank }, strides = { .rank = rank };
    uint64_t steps[MAX_DIMENSIONS], starts[MAX_DIMENSIONS], offset = 0;
    for (unsigned d = 0; d < rank; d++) {
        unsigned other = (unsigned)random_below(d + 1);
        places[d] = other == d ? d : places[other];
        places[other] = d;
    }
    for (unsigned d = 0; d < rank; d++) {
        steps[d] = random_below(5) ? 1 : random_below(3);
        starts[d] = random_below(3) ? 0 : random_below(3);
        outer.dims[places[d]] = starts[d] + (shape->dims[d] - 1) * steps[d] + 1;
    }
    struct shape packed = shape_strides(&outer);
    for (unsigned d = 0; d < rank; d++) {
        strides.dims[d] = steps[d] * packed.dims[places[d]];
        offset += starts[d] * packed.dims[places[d]];
    }
    return array_view(random_tree(dtype, outer, depth), shape, &strides, offset, IN_TREES);
}

static const struct array *random_concat(enum dtype dtype, struct shape shape, unsigned depth)
{
    const struct array *parts[4];
    unsigned dimension = (unsigned)random_below(shape.rank);
    size_t count = 2 + random_below(COUNT_OF(parts) - 1);
    for (uint64_t i = 0, left = shape.dims[dimension]; i < count; left -= shape.dims[dimension], i++) {
        shape.dims[dimension] = i + 1 < count ? random_below(left + 1) : left; /* a rank may hold nothing */
        parts[i] = random_tree(dtype, shape, depth);
    }
    return array_concat(parts, count, dimension, IN_TREES);
}

static const struct array *random_arithmetic(const struct shape *shape, unsigned depth)
{
    const struct array *terms[3] = { random_tree(random_castable(), *shape, depth) };
    size_t count = 1 + random_below(COUNT_OF(terms));
    switch (random_below(shape->rank > 1 ? 5 : 3)) {
    case 0:
        return terms[0];
    case 1:
        return array_plus_one(terms[0], IN_TREES);
    case 2:
        for (size_t i = 1; i < count; i++)
            terms[i] = random_tree(random_castable(), *shape, depth);
        return array_mean(terms, count, IN_TREES);
    default: {
        uint64_t rank = 1 + random_below(9), variant = random_below(9);
        return trees_fold(terms[0], rank, variant % 3 == 0, variant / 3 == 0);
    }
    }
}

static const struct array *random_tree(enum dtype dtype, struct shape shape, unsigned depth)
{
    if (!shape_count(&shape))
        return trees_leaf(dtype, &shape, false);
    if (!depth--)
        return made(random_leaf(dtype, &shape));
    uint64_t choice = random_below(dtype_is_castable(dtype) ? 4 : 2);
    return made(choice == 0   ? random_view(dtype, &shape, depth)
                : choice == 1 ? random_concat(dtype, shape, depth)
                              : array_cast(random_arithmetic(&shape, depth), dtype, IN_TREES));
}

const struct array *trees_random(void)
{
    bool is_large = !random_below(6);
    struct shape shape = { .rank = is_large ? 2 : 1 + (unsigned)random_below(4) };
    for (unsigned d = 0; d < shape.rank; d++)
        shape.dims[d] = is_large ? 30 + random_below(140) : 1 + random_below(9);
    enum dtype dtype =
        random_below(4) ? random_castable() : (enum dtype[]){ DTYPE_U8, DTYPE_I64 }[random_below(2)];
    return random_tree(dtype, shape, (unsigned)random_below(5));
}

const void *trees_expected(const struct array *array)
{
    void *bytes = trees_allocate(array_bytes(array));
    return cpu_read(array, 0, array->count, bytes, &trees_error) ? bytes : NULL;
}
