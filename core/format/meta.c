/* Meta's release layout: one consolidated.NN.pth per tensor-parallel rank, and params.json. */
#include "base/text.h"
#include "container/json.h"
#include "container/torch_file.h"
#include "format/derived_config.h"
#include "format/rank_slices.h"

static const char file_pattern[] = "consolidated.#.pth";

static const struct join_rule join_rules[] = {
    { "*norm.weight", JOIN_REPLICAS },
    { "*rope.freqs", JOIN_REPLICAS },
    { "output.weight", JOIN_ROWS },
    { "layers.#.attention.wq.weight", JOIN_ROWS },
    { "layers.#.attention.wk.weight", JOIN_ROWS },
    { "layers.#.attention.wv.weight", JOIN_ROWS },
    { "layers.#.attention.wo.weight", JOIN_COLUMNS },
    { "layers.#.feed_forward.w1.weight", JOIN_ROWS },
    { "layers.#.feed_forward.w3.weight", JOIN_ROWS },
    { "layers.#.feed_forward.w2.weight", JOIN_COLUMNS },
    { NULL, JOIN_UNKNOWN },
};

struct release {
    struct joiner joiner;
    struct sliced_state state;
    cJSON *params; /* NULL if there is no params.json */
};

static void release_destroy(struct release *release)
{
    json_free(&release->params);
    joiner_destroy(&release->joiner);
}

static bool probe(const struct folder *folder)
{
    return folder_match(folder, file_pattern) != NULL;
}

static const char *file_name(struct loader *loader, uint64_t rank)
{
    return arena_format(loader->arena, loader->error, "consolidated.%02" PRIu64 ".pth", rank);
}

static bool list_files(struct loader *loader, const struct folder *folder, text_list *paths)
{
    uint64_t number, ranks = 0;
    vector_each (entry, &folder->entries)
        if (text_match(entry->name, file_pattern, &number))
            ranks = max_u64(ranks, min_u64(number, INT32_MAX) + 1);
    if (!format_check_ranks(loader, folder, (int64_t)ranks))
        return false;
    for (uint64_t rank = 0; rank < ranks; rank++) {
        const char *name = file_name(loader, rank), *path = folder_file(folder, name);
        if (!path)
            return format_missing_rank(loader, folder, rank, ranks, name);
        if (!vector_push(loader->arena, paths, path, loader->error))
            return false;
    }
    return true;
}

static bool read_rank(void *context, size_t rank, const struct torch_file *file, struct error *error)
{
    struct release *release = context;
    uint64_t saved_rank;
    if (text_match(file->saved_as, "consolidated.#", &saved_rank) && saved_rank != rank)
        return error_set(error, ERROR_CORRUPT, "was saved as %s, and so holds another rank's slices",
                         file->saved_as);
    for (size_t i = 0; i < value_pairs(file->root); i++) {
        const char *name = value_text(value_key(file->root, i));
        struct rank_slice slice = { rank,
                                    joiner_read_tensor(&release->joiner, name, value_item(file->root, i)),
                                    file->file->path };
        if (!joiner_add(&release->joiner, &release->state, name, slice))
            return false;
    }
    return true;
}

/* One dimension of a rank's slice, or 0 if there is no such tensor. */
static uint64_t slice_size(const struct release *release, const char *name, unsigned dimension)
{
    const struct sliced_tensor *tensor = map_get(&release->state.by_name, name);
    return tensor ? tensor->slices.items[0].values->shape.dims[dimension] : 0;
}

static uint64_t parameter(const struct release *release, const char *key, uint64_t otherwise)
{
    return json_size(json_get(release->params, key), otherwise);
}

/* Nothing records the number of ranks, but their query heads must add up. */
static bool check_rank_count(const struct release *release, const struct folder *folder, uint64_t ranks)
{
    struct loader *loader = release->joiner.loader;
    uint64_t rows = slice_size(release, "layers.0.attention.wq.weight", 0);
    uint64_t whole = parameter(release, "n_heads", 0) * parameter(release, "head_dim", 0);
    whole = whole ? whole : slice_size(release, "norm.weight", 0);
    if (!rows || !whole)
        return error_set(loader->error, ERROR_UNSUPPORTED,
                         "%s: lacks Llama's wq or norm, so nothing tells how many ranks there were",
                         folder->path);
    if (whole % rows == 0 && whole / rows > ranks)
        return format_missing_rank(loader, folder, ranks, whole / rows, file_name(loader, ranks));
    return rows * ranks == whole ||
           error_set(loader->error, ERROR_CORRUPT,
                     "%s: its %" PRIu64 " files have %" PRIu64 " rows of wq, but the model has %" PRIu64,
                     folder->path, ranks, rows * ranks, whole);
}

static enum join find_join(const struct release *release, const char *name)
{
    if (!text_equals(name, "tok_embeddings.weight"))
        return join_for(join_rules, name);
    /* Llama 3 cuts the vocabulary, and its forerunners the width. */
    return slice_size(release, name, 1) == slice_size(release, "norm.weight", 0) ? JOIN_ROWS : JOIN_COLUMNS;
}

/* A key of params.json that may change what the model computes in a way that we do not know. */
static const char *find_strange_parameter(const cJSON *params)
{
    static const char *const known[] = { "dim",         "n_layers",       "n_heads",
                                         "n_kv_heads",  "head_dim",       "hidden_dim",
                                         "vocab_size",  "multiple_of",    "ffn_dim_multiplier",
                                         "norm_eps",    "rope_theta",     "use_scaled_rope",
                                         "max_seq_len", "max_batch_size", NULL };
    const cJSON *item;
    cJSON_ArrayForEach (item, params)
        if (!cJSON_IsNull(item) && !text_match_any(item->string, known))
            return item->string;
    return NULL;
}

static void derive_rope(const struct release *release, struct derived_config *config)
{
    const cJSON *params = release->params;
    const char *strange = find_strange_parameter(params);
    if (strange)
        derived_config_lacks(config, "ckptfs does not know what %.80s means", strange);
    else if (cJSON_IsTrue(json_get(params, "use_scaled_rope")))
        derived_config_lacks(config,
                             "the factor of use_scaled_rope is not recorded (8 in Llama 3.1, 32 in 3.2)");
    else
        derived_config_set_rope(config, json_real(json_get(params, "rope_theta"), 10000), "default", 1);
}

static bool derive_config(const struct release *release, const char *origin)
{
    struct loader *loader = release->joiner.loader;
    uint64_t ranks = loader->catalog->ranks, heads = parameter(release, "n_heads", 0),
             hidden = parameter(release, "dim", 0);
    if (!heads || !hidden)
        return error_set(loader->error, ERROR_CORRUPT, "%s: lacks dim or n_heads", origin);
    CLEANUP(derived_config_destroy) struct derived_config config = derived_config_new(loader->error);
    derived_config_set_class(&config, "llama", "LlamaForCausalLM");
    derived_config_set_size(&config, "hidden_size", hidden);
    derived_config_set_size(&config, "num_hidden_layers", parameter(release, "n_layers", 0));
    derived_config_set_size(&config, "num_attention_heads", heads);
    derived_config_set_size(&config, "num_key_value_heads", parameter(release, "n_kv_heads", heads));
    derived_config_set_size(&config, "head_dim", parameter(release, "head_dim", hidden / heads));
    derived_config_set_size(&config, "intermediate_size",
                            ranks * slice_size(release, "layers.0.feed_forward.w1.weight", 0));
    derived_config_set_size(&config, "vocab_size", ranks * slice_size(release, "output.weight", 0));
    derived_config_set_size(&config, "max_position_embeddings", parameter(release, "max_seq_len", 0));
    derived_config_set(&config, "rms_norm_eps",
                       json_create_real(json_real(json_get(release->params, "norm_eps"), 1e-5)));
    if (!parameter(release, "max_seq_len", 0))
        derived_config_set_fact(
            &config, FACT_CAVEAT,
            cJSON_CreateString("The context length is not recorded, so loaders will assume their default."));
    derive_rope(release, &config);
    return derived_config_store(&config, loader->catalog, origin);
}

static bool load(struct loader *loader, const struct folder *folder)
{
    CLEANUP(release_destroy) struct release release = { .joiner.loader = loader };
    const char *params_path = folder_file(folder, "params.json");
    text_list paths = { 0 };
    if ((params_path && !(release.params = json_load(loader->files, params_path, loader->error))) ||
        !list_files(loader, folder, &paths) ||
        !torch_files_visit(loader->files, &paths, read_rank, &release, loader->error) ||
        !check_rank_count(&release, folder, paths.count))
        return false;
    vector_each (tensor, &release.state.tensors) {
        const char *name = (*tensor)->name;
        if (!catalog_add(loader->catalog, name,
                         joiner_join(&release.joiner, *tensor, find_join(&release, name), paths.count),
                         loader->error))
            return error_prefix(loader->error, "%s", folder->path);
    }
    loader->catalog->format = "Meta consolidated";
    loader->catalog->ranks = paths.count;
    return joiner_check_repeats(&release.joiner) && (!params_path || derive_config(&release, params_path));
}

const struct format meta_format = { probe, load, "Meta's consolidated.*.pth", false };
