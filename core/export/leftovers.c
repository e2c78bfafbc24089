#include "export/leftovers.h"

#include "base/text.h"
#include "export/removal.h"
#include "io/file.h"
#include "io/listing.h"
#include "io/path.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>

#define KIND_DISCARDED "discarded-"

enum { NUMBER_DIGITS = 16 };

static bool is_leftover(const struct staging *staging, const char *name)
{
    static const char *const kinds[] = { KIND_PARTIAL, KIND_SHARES, KIND_DISCARDED };
    const char *rest = text_after(name, staging->prefix), *numbers = NULL;
    struct stat status;
    for (size_t i = 0; !numbers && i < COUNT_OF(kinds); i++)
        numbers = text_after(rest, kinds[i]);
    return numbers && strlen(numbers) >= NUMBER_DIGITS && !numbers[strspn(numbers, "0123456789abcdef-")] &&
           !text_equals(name, staging->name) &&
           fstatat(staging->parent, name, &status, AT_SYMLINK_NOFOLLOW) == 0 && S_ISDIR(status.st_mode) &&
           status.st_uid == staging->owner;
}

bool leftovers_list(const struct staging *staging, text_list *names, struct error *error)
{
    CLEANUP(listing_close) DIR *listing = listing_open(staging->parent, ".");
    for (const char *name; listing && (name = listing_next(listing));)
        if (is_leftover(staging, name) &&
            !((name = arena_string(staging->arena, name, strlen(name), error)) &&
              vector_push(staging->arena, names, name, error)))
            return false;
    return !errno || errno == EACCES || error_errno(error, "%s", staging->above);
}

/* Publishing is a rename too, so only one of the two can happen, and nothing is deleted from a folder that
 * may yet appear. */
void leftovers_discard(const struct staging *staging, const char *name)
{
    struct error ignored;
    const char *discarded = staging_new_name(staging, KIND_DISCARDED, &ignored);
    if (!discarded || renameat(staging->parent, name, staging->parent, discarded) != 0)
        return;
    CLEANUP(descriptor_close) int folder = openat(staging->parent, discarded, FOLDER_OPEN_FLAGS);
    if (folder >= 0 && (renameat(folder, SHARED_OUTPUT, folder, "discarded") == 0 || errno == ENOENT))
        remove_tree(staging->parent, discarded);
}

static bool is_running(const struct staging *staging, const char *name)
{
    CLEANUP(descriptor_close) int folder = openat(staging->parent, name, FOLDER_OPEN_FLAGS);
    return folder >= 0 && flock(folder, LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
}

static bool holds_any(const struct staging *staging, const char *name, const text_list *paths)
{
    struct error ignored;
    const char *folder = path_join(staging->above, name, staging->arena, &ignored);
    vector_each (path, paths)
        if (!folder || path_is_within(*path, folder))
            return true;
    return false;
}

bool leftovers_clear(const struct staging *staging, const char *kept_kind, const text_list *sources,
                     struct error *error)
{
    text_list names = { 0 };
    if (!leftovers_list(staging, &names, error))
        return false;
    vector_each (name, &names) {
        const char *rest = text_after(*name, staging->prefix);
        if (text_after(rest, KIND_PARTIAL) && is_running(staging, *name)) {
            error_set(error, ERROR_SYSTEM, "%s: another export is writing it", staging->target);
            return error_hint(error, "Wait for that one. If both are tasks of one job, give --distributed.");
        }
        if (!(kept_kind && text_after(rest, kept_kind)) && !holds_any(staging, *name, sources))
            leftovers_discard(staging, *name);
    }
    return true;
}
