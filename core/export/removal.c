#include "export/removal.h"

#include "io/listing.h"

#include <errno.h>
#include <unistd.h>

enum { MOST_DEPTH = 16 }; /* far more than any export has */

static void remove_at_depth(int holder, const char *name, unsigned depth)
{
    /* A mount point is busy rather than not empty, even where its device is the same. */
    if (unlinkat(holder, name, 0) == 0 || unlinkat(holder, name, AT_REMOVEDIR) == 0 ||
        (errno != ENOTEMPTY && errno != EEXIST) || depth == MOST_DEPTH)
        return;
    DIR *listing = listing_open(holder, name);
    for (const char *inner; listing && (inner = listing_next(listing));)
        remove_at_depth(dirfd(listing), inner, depth + 1);
    listing_close(&listing);
    unlinkat(holder, name, AT_REMOVEDIR);
}

void remove_tree(int holder, const char *name)
{
    remove_at_depth(holder, name, 0);
}
