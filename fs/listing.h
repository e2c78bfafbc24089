/* A folder's entries at one moment, as the kernel takes them. A run changes between the requests of one
 * listing, which would otherwise skip or repeat entries. */
#pragma once

#include "ckptfs.h"

#include <fuse_lowlevel.h>

/* Zero-initialise to start. */
struct listing {
    char *bytes;
    size_t size, capacity;
};

/* Fails only for lack of memory. */
bool listing_fill(struct listing *listing, fuse_req_t request, const struct ckptfs_node *folder);
void listing_reply(const struct listing *listing, fuse_req_t request, size_t offset, size_t size);
void listing_free(struct listing *listing);
