/* A folder that save_pretrained wrote: one file of weights, or shards and an index. */
#include "base/text.h"
#include "container/json.h"
#include "format/pytorch/whole_file.h"
#include "io/advice.h"

#include <string.h>

/* In the order that from_pretrained tries them. */
static const struct spelling {
    const char *single, *index, *stem, *extension, *shards;
} spellings[] = {
    { "model.safetensors", "model.safetensors.index.json", "model", "safetensors",
      "model-#-of-#.safetensors" },
    { "pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model", "bin",
      "pytorch_model-#-of-#.bin" },
};

static const struct spelling *find_spelling(const struct folder *folder)
{
    for (const struct spelling *spelling = spellings; spelling < spellings + COUNT_OF(spellings); spelling++)
        if (folder_file(folder, spelling->single) || folder_file(folder, spelling->index) ||
            folder_match(folder, spelling->shards))
            return spelling;
    return NULL;
}

static bool probe(const struct folder *folder)
{
    return find_spelling(folder) != NULL;
}

static bool list_shard(struct state_dict *state, const struct folder *folder, const char *name,
                       text_list *paths)
{
    struct error *error = state->loader->error;
    if (name && strchr(name, '/'))
        return error_set(error, ERROR_CORRUPT, "%s: its index names %s, which is outside the folder",
                         folder->path, name);
    const char *path = folder_file(folder, name);
    return path ? vector_push(state->scratch, paths, path, error)
                : name && format_missing_file(folder, name, error);
}

static bool add_shards(struct state_dict *state, const text_list *paths)
{
    files_open_ahead(state->loader->files, paths);
    vector_each (path, paths)
        if (!whole_file_add(state, *path))
            return false;
    return true;
}

static bool load_indexed(struct state_dict *state, const struct folder *folder, const char *path)
{
    struct error *error = state->loader->error;
    CLEANUP(json_free) cJSON *index = json_load(state->loader->files, path, error);
    const cJSON *files = json_get(index, "weight_map"), *entry;
    struct map seen = { 0 };
    text_list paths = { 0 };
    if (!cJSON_IsObject(files))
        return index && error_set(error, ERROR_CORRUPT, "%s: has no weight_map", path);
    cJSON_ArrayForEach (entry, files) {
        const char *name = cJSON_GetStringValue(entry);
        if (!name)
            return error_set(error, ERROR_CORRUPT, "%s: gives %s no file", path, entry->string);
        if (!map_get(&seen, name) &&
            !(map_put(&seen, state->scratch, name, name, error) && list_shard(state, folder, name, &paths)))
            return false;
    }
    if (!add_shards(state, &paths))
        return false;
    cJSON_ArrayForEach (entry, files)
        if (!catalog_find(state->catalog, name_unwrap(entry->string, state->scratch, error)))
            return error_set(error, ERROR_CORRUPT, "%s/%s: lacks %s, which the index places there",
                             folder->path, entry->valuestring, entry->string);
    return true;
}

/* The index is lost, but the names still say how many shards there are. */
static bool load_numbered(struct state_dict *state, const struct folder *folder,
                          const struct spelling *spelling)
{
    struct error *error = state->loader->error;
    uint64_t numbers[2], count = 0;
    text_list paths = { 0 };
    vector_each (entry, &folder->entries) {
        if (!text_match(entry->name, spelling->shards, numbers))
            continue;
        if (count && numbers[1] != count)
            return error_set(error, ERROR_CORRUPT, "%s: has the shards of two saves, and no %s", folder->path,
                             spelling->index);
        count = numbers[1];
    }
    for (uint64_t i = 1; i <= count; i++)
        if (!list_shard(state, folder,
                        arena_format(state->scratch, error, "%s-%05" PRIu64 "-of-%05" PRIu64 ".%s",
                                     spelling->stem, i, count, spelling->extension),
                        &paths))
            return false;
    return add_shards(state, &paths);
}

static bool load(struct loader *loader, const struct folder *folder)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct state_dict state = { .loader = loader, .catalog = loader->catalog, .scratch = &scratch };
    const struct spelling *spelling = find_spelling(folder);
    const char *single = folder_file(folder, spelling->single),
               *index = folder_file(folder->whole, spelling->index);
    loader->catalog->format = "Hugging Face";
    loader->catalog->has_hub_names = true;
    if (single)
        return whole_file_add(&state, single);
    return index ? load_indexed(&state, folder->whole, index)
                 : load_numbered(&state, folder->whole, spelling);
}

const struct format hub_format = { probe, load, "model.safetensors, pytorch_model.bin", true };
