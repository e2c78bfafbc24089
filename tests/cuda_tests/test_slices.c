/* Reads each tensor of a checkpoint into GPU memory through the public interface, whole and sliced, and
 * compares it with what the CPU gives the host. The arguments are the checkpoint, and its base if it has one.
 */
#include "check.h"
#include "ckptfs_tensors.h"
#include "device_memory.h"

static struct ckptfs_error error;

static void compare(struct ckptfs *const checkpoints[3], const struct ckptfs_tensor *tensor, bool is_sliced)
{
    struct ckptfs_slice slice = { .name = tensor->name,
                                  .out_bytes = tensor->element_bytes,
                                  .range_count = tensor->rank };
    for (unsigned d = 0; d < tensor->rank; d++) {
        uint64_t start = is_sliced ? tensor->shape[d] / 3 : 0;
        slice.ranges[d] = (struct ckptfs_range){ start, tensor->shape[d] - start, 1 };
        slice.out_bytes *= slice.ranges[d].count;
    }
    void *expected = slice.out = malloc(slice.out_bytes + 1);
    CHECK_DONE(ckptfs_read_slices(checkpoints[CKPTFS_DEVICE_CPU], &slice, 1, CKPTFS_HOST, &error), &error);
    for (enum ckptfs_device device = CKPTFS_DEVICE_AUTO; device <= CKPTFS_DEVICE_CUDA; device++) {
        struct device_memory memory = device_memory_new(0, slice.out_bytes, 0);
        slice.out = memory.start;
        CHECK_DONE(ckptfs_read_slices(checkpoints[device], &slice, 1, 0, &error), &error);
        CHECK(device_memory_equals(&memory, expected));
        device_memory_free(&memory);
    }
    free(expected);
}

int main(int argc, char **argv)
{
    CHECK(argc == 2 || argc == 3);
    struct ckptfs *checkpoints[3];
    for (enum ckptfs_device device = CKPTFS_DEVICE_AUTO; device <= CKPTFS_DEVICE_CUDA; device++) {
        struct ckptfs_options options = { .base = argv[2], .device = device, .gpu_memory_bytes = 1 << 20 };
        CHECK_DONE(checkpoints[device] = ckptfs_open(argv[1], &options, &error), &error);
    }
    size_t count;
    struct ckptfs_tensor *tensors = ckptfs_list_tensors(checkpoints[0], &count, &error);
    CHECK_DONE(tensors, &error);
    CHECK(count);
    for (size_t i = 0; i < 2 * count; i++)
        compare(checkpoints, &tensors[i / 2], i % 2);
    free(tensors);
    for (size_t i = 0; i < COUNT_OF(checkpoints); i++)
        ckptfs_close(checkpoints[i]);
    return 0;
}
