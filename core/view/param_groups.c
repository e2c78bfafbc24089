/* param_groups/: a file for each of the optimizer's groups, and one for all else. A tied weight is in one. */
#include "view/weights.h"

#include "container/json.h"

#include <string.h>

static bool describe_group(cJSON *groups, const char *file, const char *settings_text,
                           const tensor_list *members, struct error *error)
{
    cJSON *group = json_parse(settings_text, strlen(settings_text), error), *names = NULL;
    if (!group || !json_append(groups, group, error) ||
        !json_set(group, "file", cJSON_CreateString(file), error) ||
        !json_set(group, "parameters", names = cJSON_CreateArray(), error))
        return false;
    vector_each (tensor, members)
        if (!json_append(names, cJSON_CreateString((*tensor)->name), error))
            return false;
    return true;
}

bool param_groups_add(struct node *root, const struct catalog *catalog, uint64_t max_shard_bytes,
                      struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    CLEANUP(json_free) cJSON *groups = cJSON_CreateArray();
    struct arena *arena = catalog->arena;
    size_t count = catalog->groups.count;
    if (!count)
        return true;
    struct node *folder = node_add(root, "param_groups", NODE_FOLDER, arena, error);
    tensor_list *members = arena_array(&scratch, count + 1, sizeof *members, error);
    if (!folder || !members)
        return false;
    vector_each (tensor, &catalog->tensors)
        if (!(*tensor)->tied_to &&
            !vector_push(&scratch, &members[min_u64((size_t)(*tensor)->group, count)], *tensor, error))
            return false;
    for (size_t i = 0; i < count; i++) {
        const char *stem = arena_format(&scratch, error, "group_%zu", i);
        const char *file =
            weights_add(folder, stem, members[i].items, members[i].count, max_shard_bytes, arena, error);
        if (!file || !describe_group(groups, file, catalog->groups.items[i], &members[i], error))
            return false;
    }
    return (!members[count].count || weights_add(folder, "ungrouped", members[count].items,
                                                 members[count].count, max_shard_bytes, arena, error)) &&
           node_add_text(folder, "groups.json", json_print(groups, true, arena, error), arena, error);
}
