/* An array is a recipe for a tensor's elements, in row-major order: an immutable tree whose leaves are
 * bytes in source files. Building one reads nothing, and checks that every element has a source.
 *
 * Each constructor returns NULL if an array given to it is NULL, so that calls can nest. */
#pragma once

#include "container/blob.h"

enum array_kind {
    ARRAY_MEMORY,
    ARRAY_STORED,
    ARRAY_DEFERRED, /* where the elements lie is found on first use */
    ARRAY_VIEW,     /* a strided selection: slice, transpose, reshape */
    ARRAY_CONCAT,
    ARRAY_CAST,
    ARRAY_PLUS_ONE,
    ARRAY_FLIP, /* each element with some bits inverted */
    ARRAY_MEAN,
    ARRAY_FOLD, /* a weight with a low-rank adapter added */
};

struct array;

/* Returns the array that a deferred one stands for. Called from any thread, at every read. */
typedef const struct array *array_resolver(const struct array *deferred, struct error *error);

/* Gives `count` elements from `first`. The engine has the real one; earlier stages are handed it for the
 * few places where only values tell two tensors apart. */
typedef bool array_reader(const struct array *array, uint64_t first, uint64_t count, void *out,
                          struct error *error);

/* With neighbouring dimensions merged wherever the strides allow. */
struct view_layout {
    struct shape sizes, strides;
};

/* PEFT's W + scale * B @ A. All of W's dimensions after the first count as one. */
struct low_rank_update {
    const struct array *down;       /* A: [rank, inputs] */
    const struct array *up;         /* B: [outputs, rank] */
    const struct array *magnitudes; /* DoRA's: the length that each output's weights are scaled to; or NULL */
    float scale;
    bool is_transposed; /* W is [inputs, outputs] */
};

struct fold {
    const struct array *base;
    struct low_rank_update update; /* in fp32 */
    uint64_t rows, columns, rank;
    const struct array *unscaled; /* with `magnitudes`: the same fold without them, in fp32 */
    uint64_t serial; /* names its factors in a cache; no other factors in the process have the same */
};

struct array {
    enum array_kind kind;
    enum dtype dtype;
    unsigned depth;
    uint64_t count;
    struct shape shape;
    union {
        const void *memory;
        struct {
            struct blob *blob;
            uint64_t offset; /* in elements */
        } stored;
        struct {
            array_resolver *resolve;
            void *context;
            const struct blob *archive; /* what holds its elements, after a short header; or NULL */
        } deferred;
        struct {
            const struct array *source;
            uint64_t offset;
            const struct view_layout *layout; /* NULL for a contiguous run */
        } view;
        struct {
            size_t count;
            const struct array **parts;
            const uint64_t
                *ends; /* of each part, within one row of all that lies from the joined dimension on */
        } concat;      /* also a mean's terms, without `ends` */
        struct {
            const struct array *source;
            uint64_t flipped_bits;
        } map; /* a cast, a sum or a flip */
        const struct fold *fold;
    };
};

typedef VECTOR(const struct array *) array_list;

static inline uint64_t array_bytes(const struct array *array)
{
    return array->count * dtype_size(array->dtype);
}

/* `bytes` is borrowed. */
const struct array *array_memory(const void *bytes, size_t size, struct arena *arena, struct error *error);
const struct array *array_stored(const struct stored_tensor *tensor, struct arena *arena,
                                 struct error *error);
/* A whole blob, in one dimension. */
const struct array *array_blob(const struct blob *blob, enum dtype dtype, struct arena *arena,
                               struct error *error);
const struct array *array_deferred(enum dtype dtype, const struct shape *shape, array_resolver *resolve,
                                   void *context, struct arena *arena, struct error *error);
/* The same, for a tensor that has an archive to itself. */
const struct array *array_archived(const struct blob *archive, enum dtype dtype, const struct shape *shape,
                                   array_resolver *resolve, void *context, struct arena *arena,
                                   struct error *error);
/* The same, for a recipe that will be shaped and nested as `like` is. */
const struct array *array_deferred_like(const struct array *like, enum dtype dtype, array_resolver *resolve,
                                        void *context, struct arena *arena, struct error *error);

/* `strides` and `offset` count the source's elements in row-major order, whatever its shape. */
const struct array *array_view(const struct array *source, const struct shape *shape,
                               const struct shape *strides, uint64_t offset, struct arena *arena,
                               struct error *error);
/* The consecutive elements from `first`, as `shape`. With `first` 0, a reshape that may drop padding. */
const struct array *array_range(const struct array *source, uint64_t first, const struct shape *shape,
                                struct arena *arena, struct error *error);
/* One entry of the first dimension, without that dimension. */
const struct array *array_entry(const struct array *stacked, uint64_t index, struct arena *arena,
                                struct error *error);
const struct array *array_slice(const struct array *source, unsigned dimension, uint64_t start, uint64_t size,
                                struct arena *arena, struct error *error);
const struct array *array_concat(const struct array *const *parts, size_t count, unsigned dimension,
                                 struct arena *arena, struct error *error);
/* Rounds to nearest even. A type that is not castable stays as it is. */
const struct array *array_cast(const struct array *source, enum dtype dtype, struct arena *arena,
                               struct error *error);
/* Each element plus one, in fp32. */
const struct array *array_plus_one(const struct array *source, struct arena *arena, struct error *error);
/* Computed in fp32, which is also its type. A cast of it rounds once. */
const struct array *array_fold(const struct array *base, const struct low_rank_update *update,
                               struct arena *arena, struct error *error);
/* Summed in order in fp32, which is also its type, then divided. The terms have one shape. */
const struct array *array_mean(const struct array *const *terms, size_t count, struct arena *arena,
                               struct error *error);
