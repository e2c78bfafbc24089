/* Megatron-Core's torch_dist: a DCP folder of global tensors, with a dict of settings beside them. */
#include "base/text.h"
#include "container/torch_file.h"
#include "format/derived_config.h"
#include "format/megatron/masters.h"
#include "format/megatron/unstack.h"
#include "format/working_copies.h"
#include "io/path.h"

#include <string.h>

static const char common_key[] = "common_state/shard_0_1";

struct reader {
    struct loader *loader;
    struct dcp dcp;
    struct settings settings;
    struct masters masters;
    struct unstacker unstacker;
};

static void reader_destroy(struct reader *reader)
{
    settings_destroy(&reader->settings);
    dcp_close(&reader->dcp);
}

static bool probe(const struct folder *folder)
{
    static const char *const names[] = { "iter_#", "release", "dist_ckpt", NULL };
    bool has_metadata = folder_file(folder, "metadata.json"), has_common = folder_file(folder, "common.pt");
    if (dcp_probe(folder))
        return has_metadata || has_common || text_match_any(path_name(folder->path), names);
    return has_metadata && has_common;
}

/* A script's own DCP folder may have a metadata.json too, and then it names no back end. */
static bool read_backend(struct loader *loader, const struct folder *folder, bool *is_torch_dist)
{
    struct error ignored;
    const char *path = folder_file(folder, "metadata.json");
    CLEANUP(json_free) cJSON *metadata = path ? json_load(loader->files, path, &ignored) : NULL;
    const char *backend = json_text(metadata, "sharded_backend");
    *is_torch_dist = text_equals(backend, "torch_dist");
    if (!backend || *is_torch_dist)
        return true;
    error_set(loader->error, ERROR_UNSUPPORTED,
              "%s: names Megatron's back end %.40s, which ckptfs does not read", path, backend);
    return error_hint(loader->error, "Have Megatron save it again with --ckpt-format torch_dist.");
}

/* Megatron's torch_dcp and fsdp_dtensor are ordinary DCP, but their names and packing are not the Hub's. */
static bool load_plain_dcp(struct loader *loader, const struct folder *folder)
{
    if (!dcp_format.load(loader, folder))
        return false;
    vector_each (tensor, &loader->catalog->tensors)
        if (text_ends_with((*tensor)->name, "self_attention.linear_qkv.weight"))
            return derived_config_give_up(
                loader->catalog, "of Megatron's DCP formats, only torch_dist is translated", loader->error);
    return true;
}

static bool read_common(struct reader *reader)
{
    struct loader *loader = reader->loader;
    struct dcp *dcp = &reader->dcp;
    const struct dcp_entry *entry = map_get(&dcp->by_key, common_key);
    const char *path = folder_file(dcp->folder, "common.pt");
    struct torch_file common;
    if (path) {
        if (!torch_file_open(&common, loader->files, path, &dcp->scratch, loader->error))
            return false;
    } else if (entry) {
        const struct value *list = dcp_value(dcp, entry);
        if (!list)
            return false;
        common.root = value_at(list, 0);
        path = dcp->folder->path;
    } else {
        return format_missing_file(dcp->folder, "common.pt", loader->error);
    }
    int64_t step = value_integer(value_get(common.root, "iteration"), NO_STEP);
    loader->catalog->step = step < 0 ? NO_STEP : step;
    const struct value *arguments = value_get(common.root, "args");
    if (value_is_none(arguments))
        return settings_from_files(&reader->settings, loader, dcp->folder);
    return settings_from_arguments(&reader->settings, arguments, path, loader->error) ||
           error_prefix(loader->error, "%s", path);
}

static bool is_weight(const struct dcp_entry *entry)
{
    return entry->is_tensor && !megatron_is_optimizer_key(entry->key) && !strstr(entry->key, "_extra_state");
}

static bool read_weight(struct reader *reader, struct dcp_entry *entry, const struct array **weight,
                        const struct array **master)
{
    *weight = dcp_array(&reader->dcp, entry);
    return *weight && masters_find(&reader->masters, entry->key, *weight, master);
}

/* The entry whose key differs from that of `entry` in its last letter. */
static struct dcp_entry *find_sibling(struct dcp *dcp, const struct dcp_entry *entry, char letter)
{
    const char *key = arena_format(&dcp->scratch, dcp->loader->error, "%.*s%c", (int)strlen(entry->key) - 1,
                                   entry->key, letter);
    struct dcp_entry *sibling = key ? map_get(&dcp->by_key, key) : NULL;
    if (key && !sibling)
        error_set(dcp->loader->error, ERROR_CORRUPT, "is half of a tensor, and %s is missing", key);
    return sibling;
}

/* With singleton_local_shards, the gate's rows end in _w and the others in _v. */
static bool add_halves(struct reader *reader, struct dcp_entry *gate)
{
    struct loader *loader = reader->loader;
    struct dcp_entry *up = find_sibling(&reader->dcp, gate, 'v');
    const struct array *weights[2], *masters[2], *master = NULL;
    if (!up || !read_weight(reader, gate, &weights[0], &masters[0]) ||
        !read_weight(reader, up, &weights[1], &masters[1]))
        return false;
    const struct array *weight = array_concat(weights, 2, 0, loader->arena, loader->error);
    if (!weight ||
        (masters[0] && masters[1] && !(master = array_concat(masters, 2, 0, loader->arena, loader->error))))
        return false;
    const char *key =
        arena_string(&reader->dcp.scratch, gate->key, strlen(gate->key) - strlen("_w"), loader->error);
    return unstack(&reader->unstacker, key, weight, master);
}

static bool add_entry(struct reader *reader, struct dcp_entry *entry)
{
    const struct array *weight, *master;
    if (text_match(entry->key, "*.layers.#.*linear_fc1.*_w", NULL))
        return add_halves(reader, entry);
    if (text_match(entry->key, "*.layers.#.*linear_fc1.*_v", NULL))
        return find_sibling(&reader->dcp, entry, 'w') != NULL;
    return read_weight(reader, entry, &weight, &master) &&
           unstack(&reader->unstacker, entry->key, weight, master);
}

static bool has_weights(const struct dcp *dcp)
{
    vector_each (entry, &dcp->entries)
        if (is_weight(*entry))
            return true;
    return false;
}

/* Where a bridge saves verl's model, dist_ckpt/ has only the state of the optimizer. */
static bool load_bridged_weights(struct loader *loader, const struct folder *folder)
{
    const char *above = path_parent(folder->path, loader->arena, loader->error);
    const char *path = above ? path_join(above, "huggingface", loader->arena, loader->error) : NULL;
    if (!path)
        return false;
    if (!path_is_folder(path))
        return error_set(loader->error, ERROR_UNSUPPORTED, "%s: holds no weights, only the state of training",
                         folder->path);
    const struct folder *hub = folder_open(path, loader->arena, loader->error);
    if (hub && !hub_format.probe(hub))
        return error_set(loader->error, ERROR_INCOMPLETE, "%s: holds no weights, and neither does %s",
                         folder->path, path);
    return hub && hub_format.load(loader, hub);
}

static bool load_weights(struct reader *reader)
{
    struct loader *loader = reader->loader;
    struct catalog *catalog = loader->catalog;
    struct dcp *dcp = &reader->dcp;
    if (!dcp_check_files(dcp) || !read_common(reader) ||
        !settings_check_layout(&reader->settings, loader->error) ||
        !masters_index(&reader->masters, dcp, &reader->settings))
        return false;
    reader->unstacker = unstacker_new(loader, &reader->settings);
    vector_each (entry, &dcp->entries)
        if (is_weight(*entry) && !add_entry(reader, *entry))
            return error_prefix(loader->error, "%s: %s", dcp->folder->path, (*entry)->key);
    catalog->format = "Megatron torch_dist";
    catalog->ranks = dcp->ranks;
    if (catalog_main_dtype(catalog) == DTYPE_F32)
        catalog->masters_lost = NULL;
    return dcp_check_items(dcp, true) && working_copies_check(loader, false) &&
           megatron_derive_config(&reader->settings, loader);
}

static bool load(struct loader *loader, const struct folder *folder)
{
    CLEANUP(reader_destroy) struct reader reader = { .loader = loader };
    bool is_torch_dist;
    if (!read_backend(loader, folder, &is_torch_dist) || !dcp_open(&reader.dcp, loader, folder))
        return false;
    if (!is_torch_dist && !folder_file(folder, "common.pt") && !map_get(&reader.dcp.by_key, common_key))
        return load_plain_dcp(loader, folder);
    return has_weights(&reader.dcp) ? load_weights(&reader) : load_bridged_weights(loader, folder);
}

const struct format megatron_dist_format = { probe, load, "Megatron's metadata.json", false };
