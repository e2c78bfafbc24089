#include "format/pytorch/rank_family.h"

#include "base/text.h"

#include <ctype.h>
#include <string.h>

static const char decimal[] = "0123456789";

const char *rank_family_pattern(const char *name, struct arena *arena, struct error *error)
{
    char *pattern = arena_array(arena, strlen(name) + 1, 1, error), *end = pattern;
    for (const char *at = name; pattern && *at; at++)
        if (!isdigit((unsigned char)*at) || !isdigit((unsigned char)at[1]))
            *end++ = (char)(isdigit((unsigned char)*at) ? '#' : *at == '#' ? '*' : *at);
    return pattern;
}

/* The rank's number follows the word "rank", or else is the first in which two files differ. */
static void find_number(struct rank_family *family, const char *other)
{
    const char *name = family->name, *at = strstr(name, "rank");
    if (!at || !strpbrk(at, decimal)) {
        for (at = name; other && *at && *at == other[at - name];)
            at++;
        while (at > name && isdigit((unsigned char)at[-1]))
            at--;
    }
    at += strcspn(at, decimal);
    family->start = (size_t)(at - name);
    family->digits = strspn(at, decimal);
}

static const char *name_of(const struct rank_family *family, uint64_t rank, struct arena *arena,
                           struct error *error)
{
    const char *number = family->name + family->start;
    if (!family->digits)
        return family->name;
    return arena_format(arena, error, "%.*s%0*" PRIu64 "%s", (int)family->start, family->name,
                        *number == '0' ? (int)family->digits : 0, rank, number + family->digits);
}

bool rank_family_missing(const struct rank_family *family, struct loader *loader, uint64_t rank,
                         uint64_t ranks)
{
    return format_missing_rank(loader, family->folder, rank, ranks,
                               name_of(family, rank, loader->arena, loader->error));
}

bool rank_family_list(struct rank_family *family, struct loader *loader, const struct folder *folder,
                      const char *name, uint64_t ranks, struct arena *arena)
{
    const char *pattern = rank_family_pattern(name, arena, loader->error), *other = NULL;
    uint64_t present = 0;
    *family = (struct rank_family){ .folder = folder, .name = name };
    if (!pattern)
        return false;
    vector_each (entry, &folder->entries)
        if (text_match(entry->name, pattern, NULL)) {
            present++;
            other = text_equals(entry->name, name) ? other : entry->name;
        }
    if (ranks && present > ranks) {
        error_set(loader->error, ERROR_CORRUPT, "%s: holds more files like %s than its %" PRIu64 " ranks",
                  folder->path, name, ranks);
        return error_hint(loader->error,
                          "Two saves share this folder. Move the files of the older one away.");
    }
    find_number(family, other);
    if (!format_check_ranks(loader, folder, (int64_t)min_u64(max_u64(present, ranks), INT32_MAX)))
        return false;
    for (uint64_t rank = 0; rank < max_u64(present, ranks); rank++) {
        const char *path = folder_file(folder, name_of(family, rank, arena, loader->error));
        if (!path)
            return rank_family_missing(family, loader, rank, ranks ? ranks : present + 1);
        if (!vector_push(arena, &family->paths, path, loader->error))
            return false;
    }
    return true;
}
