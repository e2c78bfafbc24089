#include "io/listing.h"

#include "base/text.h"

#include <errno.h>
#include <unistd.h>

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
