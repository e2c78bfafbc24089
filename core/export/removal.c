#include "export/removal.h"

#include "base/text.h"

#include <errno.h>
#include <unistd.h>

enum { MOST_DEPTH = 16 }; /* far more than any export has */

DIR *listing_open(int holder, const char *name)
{
    int descriptor = openat(holder, name, FOLDER_OPEN_FLAGS);
    DIR *listing = descriptor < 0 ? NULL : fdopendir(descriptor);
    if (descriptor >= 0 && !listing)
        close(descriptor);
    return listing;
}

const char *listing_next(DIR *listing)
{
    const struct dirent *entry;
    errno = 0;
    while ((entry = readdir(listing)) &&
           (text_equals(entry->d_name, ".") || text_equals(entry->d_name, "..")))
        continue;
    return entry ? entry->d_name : NULL;
}

void listing_close(DIR *const *listing)
{
    if (*listing)
        closedir(*listing);
}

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
