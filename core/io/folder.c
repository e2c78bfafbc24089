#include "io/folder.h"

#include "base/text.h"
#include "io/file.h"
#include "io/listing.h"
#include "io/pace.h"
#include "io/path.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

static int compare_entries(const void *a, const void *b)
{
    return strverscmp(((const struct folder_entry *)a)->name, ((const struct folder_entry *)b)->name);
}

static bool index_entries(struct folder *folder, struct arena *arena, struct error *error)
{
    if (folder->entries.count)
        qsort(folder->entries.items, folder->entries.count, sizeof *folder->entries.items, compare_entries);
    vector_each (entry, &folder->entries)
        if (!map_put(&folder->by_name, arena, entry->name, entry, error))
            return false;
    return true;
}

static bool add_entries(struct folder *folder, const char *path, struct arena *arena, struct error *error)
{
    CLEANUP(listing_close) DIR *listing = opendir(path);
    if (!listing)
        return error_errno(error, "%s", path);
    for (;;) {
        errno = 0;
        const struct dirent *found = readdir(listing);
        if (!found)
            return errno ? error_errno(error, "%s", path) : index_entries(folder, arena, error);
        /* "._NAME" is what macOS leaves beside each file that it copies. */
        if (text_equals(found->d_name, ".") || text_equals(found->d_name, "..") ||
            text_after(found->d_name, "._") || map_get(&folder->by_name, found->d_name))
            continue;
        struct folder_entry entry = { .path = path_join(path, found->d_name, arena, error) };
        if (!entry.path)
            return false;
        entry.name = path_name(entry.path);
        entry.is_folder = found->d_type == DT_DIR || (found->d_type != DT_REG && path_is_folder(entry.path));
        if (!vector_push(arena, &folder->entries, entry, error))
            return false;
    }
}

static struct folder *new_folder(const char *path, struct arena *arena, struct error *error)
{
    struct folder *folder = path ? arena_new(arena, struct folder, error) : NULL;
    if (folder)
        *folder = (struct folder){ .path = path, .whole = folder };
    return folder;
}

struct folder *folder_open(const char *path, struct arena *arena, struct error *error)
{
    struct folder *folder = new_folder(path, arena, error);
    return folder && add_entries(folder, path, arena, error) ? folder : NULL;
}

bool folder_join(struct folder *folder, const char *path, struct arena *arena, struct error *error)
{
    return vector_push(arena, &folder->other_paths, path, error) && add_entries(folder, path, arena, error);
}

struct folder *folder_open_relative(const struct folder *folder, const char *relative, struct arena *arena,
                                    struct error *error)
{
    struct folder *opened = new_folder(path_join(folder->path, relative, arena, error), arena, error);
    if (!opened || (path_is_folder(opened->path) && !add_entries(opened, opened->path, arena, error)))
        return NULL;
    vector_each (other, &folder->other_paths) {
        const char *path = path_join(*other, relative, arena, error);
        if (!path || (path_is_folder(path) && !folder_join(opened, path, arena, error)))
            return NULL;
    }
    return opened;
}

struct folder *folder_only(const struct folder *folder, const char *name, struct arena *arena,
                           struct error *error)
{
    const struct folder_entry *entry = map_get(&folder->by_name, name);
    if (!entry)
        return error_null(error, ERROR_SYSTEM, "%s: has no file named %s", folder->path, name);
    struct folder *only = new_folder(folder->path, arena, error);
    if (!only || !vector_push(arena, &only->entries, *entry, error) || !index_entries(only, arena, error))
        return NULL;
    only->whole = folder;
    return only;
}

static void add_to_digest(struct folder_digest *digest, const char *path, unsigned levels)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct error ignored; /* what cannot be read counts as absent */
    struct stat status;
    const struct folder *folder = folder_open(path, &scratch, &ignored);
    if (!folder)
        return;
    vector_each (entry, &folder->entries)
        if (entry->is_folder && levels) {
            add_to_digest(digest, entry->path, levels - 1);
        } else if (!entry->is_folder && stat(entry->path, &status) == 0) {
            digest->stamp += XXH3_64bits_withSeed(entry->path, strlen(entry->path), file_stamp(&status));
            if (pace_seconds(status.st_ctim) > pace_seconds(digest->changed))
                digest->changed = status.st_ctim;
        }
}

struct folder_digest folder_digest(const char *path)
{
    struct folder_digest digest = { 0 };
    add_to_digest(&digest, path, 1);
    return digest;
}

static const char *find(const struct folder *folder, const char *name, bool is_folder)
{
    const struct folder_entry *entry = folder && name ? map_get(&folder->by_name, name) : NULL;
    return entry && entry->is_folder == is_folder ? entry->path : NULL;
}

const char *folder_file(const struct folder *folder, const char *name)
{
    return find(folder, name, false);
}

const char *folder_subfolder(const struct folder *folder, const char *name)
{
    return find(folder, name, true);
}

const struct folder_entry *folder_match(const struct folder *folder, const char *pattern)
{
    for (size_t i = 0; folder && i < folder->entries.count; i++)
        if (!folder->entries.items[i].is_folder && text_match(folder->entries.items[i].name, pattern, NULL))
            return &folder->entries.items[i];
    return NULL;
}
