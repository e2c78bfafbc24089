/* What benchmark.py calls. */
#pragma once

#include <stddef.h>

struct load_target {
    const char *name;
    void *out;
    size_t size;
};

/* Opens `source`, fills the targets in bf16, and closes it. `device` is an enum ckptfs_device, and `place` is
 * -1 or a GPU's index. Returns why it failed, or NULL. */
__attribute__((visibility("default"))) const char *load_all(const char *source, const char *base, int device,
                                                            int place, const struct load_target *targets,
                                                            size_t count);
