/* The FUSE handlers. Each translates, calls the core once and replies once. */
#pragma once

#include "server.h"

#include <fuse_lowlevel.h>
#include <pthread.h>
#include <stdatomic.h>

enum { MAX_REQUEST_BYTES = 1 << 20 };

/* The session's user data. */
struct mount {
    struct ckptfs *checkpoint;
    const struct server_options *options;
    pthread_key_t reply_buffer;
    dev_t device;
    atomic_flag has_opened;
};

extern const struct fuse_lowlevel_ops mount_operations;
