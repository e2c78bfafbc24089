/* Listing through descriptors, so that no link leads anywhere else. */
#pragma once

#include <dirent.h>
#include <fcntl.h>

enum { FOLDER_OPEN_FLAGS = O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC };

/* Returns NULL, with errno, if it cannot. */
DIR *listing_open(int holder, const char *name);
/* The next name other than `.` and `..`. At the end, errno is 0 unless the listing failed. */
const char *listing_next(DIR *listing);
/* For CLEANUP. */
void listing_close(DIR *const *listing);
