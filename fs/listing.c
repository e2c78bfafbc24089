#include "listing.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

struct filler {
    struct listing *listing;
    fuse_req_t request;
    bool has_failed;
};

static void add_entry(void *context, const char *name, const struct stat *status)
{
    struct filler *filler = context;
    struct listing *listing = filler->listing;
    size_t end = listing->size + fuse_add_direntry(filler->request, NULL, 0, name, NULL, 0);
    if (end > listing->capacity) {
        char *grown = realloc(listing->bytes, 2 * end);
        if (!grown) {
            filler->has_failed = true;
            return;
        }
        listing->bytes = grown;
        listing->capacity = 2 * end;
    }
    fuse_add_direntry(filler->request, listing->bytes + listing->size, end - listing->size, name, status,
                      (off_t)end);
    listing->size = end;
}

bool listing_fill(struct listing *listing, fuse_req_t request, const struct ckptfs_node *folder)
{
    struct filler filler = { listing, request, false };
    struct stat status;
    listing->size = 0;
    ckptfs_stat(folder, &status);
    add_entry(&filler, ".", &status);
    add_entry(&filler, "..", &status);
    ckptfs_list(folder, add_entry, &filler);
    if (filler.has_failed)
        listing->size = 0;
    return !filler.has_failed;
}

/* The kernel drops an entry that is cut short, and asks for it again. */
void listing_reply(const struct listing *listing, fuse_req_t request, size_t offset, size_t size)
{
    char copy[16 << 10]; /* the folder may be closed, and `listing` freed, before the reply returns */
    size_t left = offset < listing->size ? listing->size - offset : 0;
    size = MIN(left, MIN(size, sizeof copy));
    if (size)
        memcpy(copy, listing->bytes + offset, size);
    fuse_reply_buf(request, copy, size);
}

void listing_free(struct listing *listing)
{
    free(listing->bytes);
    free(listing);
}
