/* Reads DCP's metadata into entries, and nests them as they were before saving. */
#include "format/pytorch/dcp.h"

#include "base/text.h"
#include "container/pickle.h"

#include <string.h>

bool dcp_probe(const struct folder *folder)
{
    return folder_file(folder, ".metadata") || folder_match(folder, "__#.metadata") ||
           folder_match(folder, "*.distcp");
}

static bool read_entry(struct dcp *dcp, const char *key, const struct value *description)
{
    struct error *error = dcp->loader->error;
    struct dcp_entry found = { .key = key, .is_tensor = value_get(description, "size") != NULL };
    const struct value *properties = value_get(description, "properties"),
                       *chunks = value_get(description, "chunks");
    const struct value *dtype = value_get(properties, "dtype");
    found.dtype_name = value_class(dtype ? dtype : value_at(value_state(properties), 0));
    if (found.is_tensor && !value_shape(value_get(description, "size"), &found.shape, error))
        return false;

    struct dcp_entry *entry = map_get(&dcp->by_key, key);
    if (!entry && (!(entry = arena_copy(&dcp->scratch, &found, sizeof found, error)) ||
                   !map_put(&dcp->by_key, &dcp->scratch, key, entry, error) ||
                   !vector_push(&dcp->scratch, &dcp->entries, entry, error)))
        return false;
    if (entry->is_tensor != found.is_tensor || !shape_equals(&entry->shape, &found.shape))
        return error_set(error, ERROR_CORRUPT, "has another shape than in an earlier rank's metadata");
    if ((dcp->pieces += value_length(chunks)) > MAX_PIECES)
        return error_set(error, ERROR_UNSUPPORTED, "passes the limit of %d pieces", MAX_PIECES);
    for (size_t i = 0; i < value_length(chunks); i++)
        if (!vector_push(&dcp->scratch, &entry->chunks, value_at(chunks, i), error))
            return false;
    return true;
}

static bool read_place(struct dcp *dcp, const struct value *index, const struct value *storage)
{
    struct error *error = dcp->loader->error;
    const char *key = value_text(value_get(index, "fqn")),
               *name = value_text(value_get(storage, "relative_path"));
    int64_t offset = value_integer(value_get(storage, "offset"), -1),
            length = value_integer(value_get(storage, "length"), -1);
    if (!key || !name || offset < 0 || length < 0)
        return error_set(error, ERROR_CORRUPT, "its storage_data is malformed");
    if (strchr(name, '/'))
        return error_set(error, ERROR_CORRUPT, "names the data file %s, which is outside its folder", name);

    struct dcp_file *file = map_get(&dcp->files_by_name, name);
    if (!file) {
        uint64_t numbers[2];
        if (!(file = arena_new(&dcp->scratch, struct dcp_file, error)) ||
            !map_put(&dcp->files_by_name, &dcp->scratch, name, file, error) ||
            !vector_push(&dcp->scratch, &dcp->files, file, error))
            return false;
        file->name = name;
        if (text_match(name, "__#_#.distcp", numbers))
            dcp->ranks = max_u64(dcp->ranks, min_u64(numbers[0], INT32_MAX) + 1);
    }
    file->least_size = max_u64(file->least_size, (uint64_t)offset + (uint64_t)length);
    struct dcp_entry *entry = map_get(&dcp->by_key, key);
    struct dcp_place place = { value_get(index, "offset"), storage, file };
    return !entry || vector_push(&dcp->scratch, &entry->places, place, error);
}

static bool read_tables(struct dcp *dcp, const struct value *metadata)
{
    struct error *error = dcp->loader->error;
    const struct value *entries = value_get(metadata, "state_dict_metadata"),
                       *paths = value_get(metadata, "planner_data");
    const struct value *places = value_get(metadata, "storage_data");
    if (!value_is_dict(entries) || !value_is_dict(places))
        return error_set(error, ERROR_CORRUPT, "is not the metadata of a distributed checkpoint");
    for (size_t i = 0; i < value_pairs(entries); i++) {
        const char *key = value_text(value_key(entries, i));
        if (!key)
            return error_set(error, ERROR_CORRUPT, "has a key that is not text");
        if (!read_entry(dcp, key, value_item(entries, i)))
            return error_prefix(error, "%s", key);
    }
    for (size_t i = 0; i < value_pairs(paths); i++) {
        const char *key = value_text(value_key(paths, i));
        struct dcp_entry *entry = key ? map_get(&dcp->by_key, key) : NULL;
        if (entry && value_length(value_item(paths, i)))
            entry->path = value_item(paths, i);
    }
    for (size_t i = 0; i < value_pairs(places); i++)
        if (!read_place(dcp, value_key(places, i), value_item(places, i)))
            return false;
    return true;
}

static bool read_metadata(struct dcp *dcp, const char *path)
{
    CLEANUP(arena_destroy) struct arena bytes = { 0 };
    struct error *error = dcp->loader->error;
    const struct file *file = file_open(dcp->loader->files, path, error);
    if (!file || !file_check_downloaded(file, error))
        return false;
    struct cursor in = { file_load(file, 0, file->size, &bytes, error), file->size };
    if (!in.next)
        return false;
    dcp->metadata = pickle_parse(&in, NULL, NULL, &dcp->scratch, error);
    return (dcp->metadata && read_tables(dcp, dcp->metadata)) || error_prefix(error, "%s", path);
}

/* Nothing records how many ranks there were, but each leaves a metadata file beside its data. */
static bool read_rank_metadata(struct dcp *dcp)
{
    uint64_t numbers[2], ranks = 0;
    vector_each (entry, &dcp->folder->entries)
        if (text_match(entry->name, "__#.metadata", numbers) ||
            text_match(entry->name, "__#_#.distcp", numbers))
            ranks = max_u64(ranks, min_u64(numbers[0], INT32_MAX) + 1);
    if (!format_check_ranks(dcp->loader, dcp->folder, (int64_t)ranks))
        return false;
    for (uint64_t rank = 0; rank < ranks; rank++) {
        const char *name = arena_format(&dcp->scratch, dcp->loader->error, "__%" PRIu64 ".metadata", rank);
        const char *path = folder_file(dcp->folder, name);
        if (!(path ? read_metadata(dcp, path)
                   : format_missing_rank(dcp->loader, dcp->folder, rank, ranks, name)))
            return false;
    }
    return true;
}

bool dcp_open(struct dcp *dcp, struct loader *loader, const struct folder *folder)
{
    const char *path = folder_file(folder, ".metadata");
    *dcp = (struct dcp){ .loader = loader, .folder = folder, .ranks = 1 };
    dcp->is_per_rank = !path && folder_match(folder, "__#.metadata");
    if (!path && !dcp->is_per_rank) {
        error_set(loader->error, ERROR_INCOMPLETE, "%s: .metadata is missing", folder->path);
        return error_hint(loader->error, "It is written last, so the save may still be running. It is also a "
                                         "hidden file, which `cp *` leaves out.");
    }
    return (path ? read_metadata(dcp, path) : read_rank_metadata(dcp)) &&
           format_check_ranks(loader, folder, (int64_t)dcp->ranks);
}

void dcp_close(struct dcp *dcp)
{
    arena_destroy(&dcp->scratch);
}

static bool is_wanted_value(const struct dcp *dcp, const struct dcp_entry *entry)
{
    static const char *const steps[] = { "step",     "global_step",     "train_state.step",
                                         "app.step", "app.global_step", NULL };
    for (size_t i = 0; i < value_length(entry->path); i++)
        if (text_equals(value_text(value_at(entry->path, i)), "param_groups"))
            return true;
    return text_match_any(entry->key, steps) ||
           (dcp->loader->wants_state && text_ends_with(entry->key, ".step"));
}

static struct value *make_leaf(struct dcp *dcp, struct dcp_entry *entry)
{
    if (!entry->is_tensor && is_wanted_value(dcp, entry))
        return (struct value *)dcp_value(dcp, entry);
    struct value *leaf =
        value_new(entry->is_tensor ? VALUE_STAND_IN : VALUE_BYTES, &dcp->scratch, dcp->loader->error);
    if (leaf)
        leaf->external = entry;
    return leaf;
}

static bool put(struct dcp *dcp, struct value *dict, const char *key, struct value *item)
{
    struct error *error = dcp->loader->error;
    struct value *text = item ? value_new(VALUE_TEXT, &dcp->scratch, error) : NULL;
    if (text)
        text->text = key;
    return text && value_append(dict, text, &dcp->scratch, error) &&
           value_append(dict, item, &dcp->scratch, error);
}

static const char *path_part(struct dcp *dcp, const struct value *path, size_t index)
{
    const struct value *part = value_at(path, index);
    return value_text(part)
               ? value_text(part)
               : arena_format(&dcp->scratch, dcp->loader->error, "%" PRId64, value_integer(part, -1));
}

static bool nest_entry(struct dcp *dcp, struct map *dicts, struct value *dict, struct dcp_entry *entry)
{
    struct error *error = dcp->loader->error;
    size_t length = value_length(entry->path);
    if (length > MAX_PICKLE_NESTING)
        return error_set(error, ERROR_UNSUPPORTED, "%s: nests deeper than the limit of %d", dcp->folder->path,
                         MAX_PICKLE_NESTING);
    for (size_t i = 0; i + 1 < length; i++) {
        const char *part = path_part(dcp, entry->path, i);
        const char *address = part ? arena_format(&dcp->scratch, error, "%p %s", (void *)dict, part) : NULL;
        struct value *child = address ? map_get(dicts, address) : NULL;
        if (!child &&
            (!address || !put(dcp, dict, part, child = value_new(VALUE_DICT, &dcp->scratch, error)) ||
             !map_put(dicts, &dcp->scratch, address, child, error)))
            return false;
        dict = child;
    }
    const char *last = length ? path_part(dcp, entry->path, length - 1) : entry->key;
    return last && put(dcp, dict, last, make_leaf(dcp, entry));
}

const struct value *dcp_nest(struct dcp *dcp)
{
    struct map dicts = { 0 };
    struct value *root = value_new(VALUE_DICT, &dcp->scratch, dcp->loader->error);
    vector_each (entry, &dcp->entries)
        if (!root || !nest_entry(dcp, &dicts, root, *entry))
            return NULL;
    return root;
}
