/* A folder's listing, read once. It may join several folders, as when each node saved to its own disk. */
#pragma once

#include "base/map.h"

#include <time.h>

struct folder_entry {
    const char *name, *path;
    bool is_folder;
};

struct folder {
    const char *path;
    text_list other_paths;               /* of the folders that were joined to it */
    VECTOR(struct folder_entry) entries; /* by name, with numbers in numeric order */
    struct map by_name;
    const struct folder *whole; /* the full listing, which is this one unless it shows one chosen file */
};

struct folder *folder_open(const char *path, struct arena *arena, struct error *error);
/* Adds the entries of `path` whose names `folder` does not have yet. */
bool folder_join(struct folder *folder, const char *path, struct arena *arena, struct error *error);
/* Opens `relative` under each of the joined folders. It is empty if none has it. */
struct folder *folder_open_relative(const struct folder *folder, const char *relative, struct arena *arena,
                                    struct error *error);
/* A listing of the same folder that shows one file. */
struct folder *folder_only(const struct folder *folder, const char *name, struct arena *arena,
                           struct error *error);

/* What the files in a folder and its subfolders tell, for where its own times cannot be trusted: an object
 * store has no folders, and its mount may date one by when it was last listed. */
struct folder_digest {
    uint64_t stamp; /* changes when a file is added, removed, written or replaced */
    struct timespec changed;
};

struct folder_digest folder_digest(const char *path);

/* These take a NULL folder as empty, and return NULL if there is no such entry. */
const char *folder_file(const struct folder *folder, const char *name);
const char *folder_subfolder(const struct folder *folder, const char *name);
/* The first file whose name fits a pattern of text_match. */
const struct folder_entry *folder_match(const struct folder *folder, const char *pattern);
