#include "io/hub_cache.h"

#include "base/text.h"
#include "io/folder.h"
#include "io/path.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *setting(const char *name)
{
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

/* huggingface_hub expands these itself, so users set them unexpanded. */
static const char *expand(const char *path, struct arena *arena, struct error *error)
{

    if (path && text_after(path, "~/") && setting("HOME"))
        path = arena_format(arena, error, "%s%s", setting("HOME"), path + 1);
    for (size_t done = 0; path && strchr(path + done, '$');) {
        const char *dollar = strchr(path + done, '$'), *start = dollar + 1 + (dollar[1] == '{');
        size_t size = strspn(start, TEXT_WORD_CHARACTERS);
        const char *name = arena_string(arena, start, size, error), *value = name ? getenv(name) : NULL;
        done = (size_t)(dollar - path) + (value ? strlen(value) : 1);
        if (value)
            path = arena_format(arena, error, "%.*s%s%s", (int)(dollar - path), path, value,
                                start + size + (dollar[1] == '{' && start[size]));
    }
    return path;
}

static const char *find_root(struct arena *arena, struct error *error)
{
    static const char *const places[][2] = { { "HF_HUB_CACHE", "" },
                                             { "HUGGINGFACE_HUB_CACHE", "" },
                                             { "HF_HOME", "/hub" },
                                             { "XDG_CACHE_HOME", "/huggingface/hub" },
                                             { "HOME", "/.cache/huggingface/hub" } };
    for (size_t i = 0; i < COUNT_OF(places); i++)
        if (setting(places[i][0]))
            return expand(arena_format(arena, error, "%s%s", setting(places[i][0]), places[i][1]), arena,
                          error);
    return NULL;
}

static const char *find_snapshot(const char *model, struct arena *arena, struct error *error)
{
    char commit[65];
    const char *reference = path_join(model, "refs/main", arena, error),
               *snapshots = path_join(model, "snapshots", arena, error);
    FILE *file = reference && snapshots ? fopen(reference, "re") : NULL;
    if (file) {
        bool has_commit = fscanf(file, " %64[0-9a-zA-Z]", commit) == 1;
        fclose(file);
        return has_commit ? path_join(snapshots, commit, arena, error) : NULL;
    }
    /* A download of a pinned revision leaves no reference. */
    const struct folder *folder = snapshots ? folder_open(snapshots, arena, error) : NULL;
    return folder && folder->entries.count == 1 ? folder->entries.items[0].path : NULL;
}

const char *hub_cache_find(const char *name, struct arena *arena)
{
    struct error ignored;
    const char *slash = strchr(name, '/'), *root = find_root(arena, &ignored);
    if (!root || (slash && strchr(slash + 1, '/')))
        return NULL;
    const char *model = slash ? arena_format(arena, &ignored, "%s/models--%.*s--%s", root,
                                             (int)(slash - name), name, slash + 1)
                              : arena_format(arena, &ignored, "%s/models--%s", root, name);
    const char *snapshot = model ? find_snapshot(model, arena, &ignored) : NULL;
    return snapshot && path_is_folder(snapshot) ? snapshot : NULL;
}
