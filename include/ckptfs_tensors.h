/* A checkpoint's tensors, read straight into memory. They are those that `ckptfs info --tensors` lists: the
 * top view's, with the names and types that the options ask for. libckptfs(3) has an example. */
#ifndef CKPTFS_TENSORS_H
#define CKPTFS_TENSORS_H

#include "ckptfs.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { CKPTFS_MAX_DIMENSIONS = 8, CKPTFS_HOST = -1 };

/* The texts live as long as the checkpoint. */
struct ckptfs_tensor {
    const char *name;
    const char *dtype;       /* as safetensors spells it: BF16 */
    const char *torch_dtype; /* as torch does: bfloat16 */
    const char *tied_to;     /* the name whose values this one repeats, or NULL */
    size_t element_bytes;    /* as in torch, an element of F4 is a pair of values */
    unsigned rank;
    uint64_t shape[CKPTFS_MAX_DIMENSIONS];
};

/* `count` indices from `start`, `step` apart. A step of 0 means 1. */
struct ckptfs_range {
    uint64_t start, count, step;
};

/* Part of a tensor, and the memory that gets it in row-major order. With only `name`, `out` and `out_bytes`
 * set, it is the whole tensor. */
struct ckptfs_slice {
    const char *name;
    void *out;
    size_t out_bytes;     /* exactly the slice's size */
    const char *dtype;    /* NULL, or F32, BF16 or F16 to convert a tensor that is one of those */
    bool is_flat;         /* takes the tensor as having one dimension */
    unsigned range_count; /* the dimensions after these are taken whole */
    struct ckptfs_range ranges[CKPTFS_MAX_DIMENSIONS];
};

/* In the model's own order, where the files keep it. The caller frees the list. */
struct ckptfs_tensor *ckptfs_list_tensors(const struct ckptfs *checkpoint, size_t *count,
                                          struct ckptfs_error *error);

/* Checks all the slices, then reads them on all the checkpoint's threads. `place` is CKPTFS_HOST, or the
 * index of the GPU whose memory each `out` points to. That memory is written after all the work that the
 * process has started on the GPU, and is complete on return. With no slices, this tells whether the GPU can
 * be used. */
bool ckptfs_read_slices(const struct ckptfs *checkpoint, const struct ckptfs_slice *slices, size_t count,
                        int place, struct ckptfs_error *error);

#ifdef __cplusplus
}
#endif

#endif
