/* Loads a checkpoint through the public interface. */
#include "loader.h"

#include "check.h"
#include "ckptfs_tensors.h"

const char *load_all(const char *source, const char *base, int device, int place,
                     const struct load_target *targets, size_t count)
{
    static struct ckptfs_error error;
    struct ckptfs_options options = { .dtype = CKPTFS_DTYPE_BF16,
                                      .base = base,
                                      .device = (enum ckptfs_device)device };
    struct ckptfs_slice *slices = calloc(count, sizeof *slices);
    CHECK(slices);
    for (size_t i = 0; i < count; i++)
        slices[i] = (struct ckptfs_slice){ .name = targets[i].name,
                                           .out = targets[i].out,
                                           .out_bytes = targets[i].size };
    struct ckptfs *checkpoint = ckptfs_open(source, &options, &error);
    bool is_done = checkpoint && ckptfs_read_slices(checkpoint, slices, count, place, &error);
    ckptfs_close(checkpoint);
    free(slices);
    return is_done ? NULL : error.message;
}
