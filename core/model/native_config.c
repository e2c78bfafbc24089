#include "model/native_config.h"

#include "base/text.h"
#include "container/json.h"
#include "format/derived_config.h"
#include "transform/config.h"
#include "transform/native_names.h"

struct trial {
    struct model *model;
    cJSON *config;
    const cJSON *derived;
    struct catalog *copy; /* takes the notes, so that a config that fails leaves none */
    struct error *error;
};

/* Other counts of heads can give the same shapes, and would cut the fused tensors in the wrong places. */
static bool check_heads(const struct trial *trial)
{
    struct decoder stated, recorded;
    if (!decoder_is_known(trial->derived))
        return true;
    if (!decoder_read(trial->config, &stated, trial->error) ||
        !decoder_read(trial->derived, &recorded, trial->error))
        return false;
    return (stated.heads == recorded.heads && stated.key_heads == recorded.key_heads) ||
           error_set(trial->error, ERROR_CORRUPT,
                     "it has %" PRIu64 " query and %" PRIu64 " key-value heads, but training had %" PRIu64
                     " and %" PRIu64,
                     stated.heads, stated.key_heads, recorded.heads, recorded.key_heads);
}

static bool note_setting(const struct trial *trial, const char *key, const char *outcome)
{
    struct catalog *copy = trial->copy;
    const char *text = json_print(json_get(trial->derived, key), false, copy->arena, trial->error);
    return text && catalog_note(copy,
                                arena_format(copy->arena, trial->error,
                                             "The config's %s is not what training used, %s, and is %s.", key,
                                             text, outcome),
                                trial->error);
}

/* Takes `keys`, which end with NULL, from the trainer's records. A config that the user named is left alone.
 */
static bool follow_records(const struct trial *trial, const char *const *keys)
{
    if (trial->model->options->config)
        return note_setting(trial, keys[0], "kept");
    for (const char *const *key = keys; *key; key++) {
        const cJSON *recorded = json_get(trial->derived, *key);
        cJSON_DeleteItemFromObjectCaseSensitive(trial->config, *key);
        if (recorded && !json_add(trial->config, *key, cJSON_Duplicate(recorded, true), trial->error))
            return false;
    }
    return note_setting(trial, keys[0], "corrected");
}

static double setting_value(const cJSON *setting)
{
    return cJSON_IsBool(setting) ? cJSON_IsTrue(setting) : json_real(setting, 0);
}

/* The base and the factor by which a config scales positions, in the spelling of either transformers 4 or 5.
 */
static void read_rope(const cJSON *config, double *theta, double *factor)
{
    const cJSON *rope = json_get(config, "rope_scaling");
    rope = cJSON_IsObject(rope) ? rope : json_get(config, "rope_parameters");
    *theta = json_real(json_get(rope, "rope_theta"), json_real(json_get(config, "rope_theta"), 0));
    *factor = json_real(json_get(rope, "factor"), 1);
}

static bool follow_settings(const struct trial *trial)
{
    static const char *const rope_keys[] = { "rope_parameters", "rope_scaling", "rope_theta", NULL };
    static const char *const keys[] = { "rms_norm_eps", "tie_word_embeddings", "num_experts_per_tok",
                                        "norm_topk_prob" };
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        const cJSON *stated = json_get(trial->config, keys[i]), *recorded = json_get(trial->derived, keys[i]);
        if (recorded && (!stated || setting_value(stated) != setting_value(recorded)) &&
            !follow_records(trial, (const char *const[]){ keys[i], NULL }))
            return false;
    }
    double theta, factor, recorded_theta, recorded_factor;
    read_rope(trial->config, &theta, &factor);
    read_rope(trial->derived, &recorded_theta, &recorded_factor);
    if (recorded_theta == 0 || (theta == recorded_theta && factor == recorded_factor))
        return true;
    /* A script may scale positions in code of its own, which leaves no record. */
    return factor != 1 && recorded_factor == 1 ? note_setting(trial, rope_keys[0], "kept")
                                               : follow_records(trial, rope_keys);
}

static uint64_t padded_rows(const struct catalog *catalog)
{
    const struct tensor *embedding = catalog_find(catalog, megatron_family.embedding);
    return embedding ? embedding->values->shape.dims[0] : 0;
}

static bool set_vocabulary(struct catalog *catalog, cJSON *config, uint64_t size, const char *reason,
                           struct error *error)
{
    int64_t stated = json_integer(json_get(config, "vocab_size"), 0);
    return json_set(config, "vocab_size", json_create_integer((int64_t)size), error) &&
           catalog_note(catalog,
                        arena_format(catalog->arena, error,
                                     "vocab_size is corrected from %" PRId64 " to %" PRIu64 ", %s.", stated,
                                     size, reason),
                        error);
}

/* The rows past vocab_size are cut off, so they must be padding and not tokens that training added. */
static bool keep_trained_rows(const struct trial *trial)
{
    uint64_t rows = padded_rows(trial->copy),
             stated = (uint64_t)json_integer(json_get(trial->config, "vocab_size"), 0);
    uint64_t tokens = (uint64_t)json_integer(derived_config_fact(trial->derived, FACT_TRUE_VOCABULARY), 0);
    uint64_t unit = (uint64_t)json_integer(derived_config_fact(trial->derived, FACT_PADDING_UNIT), 0);
    if (tokens && (stated < tokens || stated > rows))
        return set_vocabulary(trial->copy, trial->config, tokens, "which training used", trial->error);
    if (!tokens && unit && stated < rows && rows - stated >= unit)
        return set_vocabulary(trial->copy, trial->config, rows,
                              "since padding does not explain the embedding's rows", trial->error);
    return true;
}

static bool check_head(const struct trial *trial)
{
    if (catalog_find(trial->copy, "lm_head.weight"))
        return true;
    if (cJSON_IsFalse(json_get(trial->config, "tie_word_embeddings")))
        return error_set(trial->error, ERROR_CORRUPT,
                         "its embedding is not tied, but the checkpoint has no output layer");
    return json_set(trial->config, "tie_word_embeddings", cJSON_CreateTrue(), trial->error);
}

bool native_config_reconcile(struct model *model, cJSON *config, const cJSON *derived, struct error *error)
{
    struct trial trial = { model, config, derived, catalog_copy(model->trained, error), error };
    if (!trial.copy || !check_heads(&trial) || !follow_settings(&trial) || !keep_trained_rows(&trial) ||
        !transform_native_names(trial.copy, config, error) || !config_reconcile(config, trial.copy, error) ||
        !check_head(&trial))
        return false;
    model->trained->notes = trial.copy->notes;
    return true;
}

static bool note_derived(struct catalog *catalog, const cJSON *derived, struct error *error)
{
    const char *lacks = cJSON_GetStringValue(derived_config_fact(derived, FACT_LACKS));
    const char *caveat = cJSON_GetStringValue(derived_config_fact(derived, FACT_CAVEAT));
    if (lacks)
        return catalog_note(catalog,
                            arena_format(catalog->arena, error, "No config is derived from %s: %s.",
                                         catalog->derived_config_origin, lacks),
                            error);
    return catalog_note(
        catalog,
        arena_format(catalog->arena, error,
                     "config.json is derived, and has no token ids. %s%sFor the model's own, give --base.",
                     caveat ? caveat : "", caveat ? " " : ""),
        error);
}

bool native_config_use_derived(struct model *model, const cJSON *derived, struct error *error)
{
    struct catalog *catalog = model->trained;
    CLEANUP(json_free) cJSON *config = derived_config_parse(catalog, error);
    if (!config || !native_config_reconcile(model, config, derived, error) ||
        !note_derived(catalog, derived, error))
        return false;
    if (derived_config_fact(derived, FACT_LACKS))
        return true;
    /* Meta records no tie, and always saves the output layer. */
    if (!json_get(config, "tie_word_embeddings") &&
        !json_add(config, "tie_word_embeddings", cJSON_CreateFalse(), error))
        return false;
    derived_config_remove_facts(config);
    model->config = config;
    model->config_origin = catalog->derived_config_origin;
    config = NULL;
    return true;
}

/* One more than the highest id among a tokenizer's added tokens, which come last. */
static uint64_t count_tokens(struct model *model, const struct folder *tokenizer)
{
    static const char *const lists[][2] = { { "tokenizer_config.json", "added_tokens_decoder" },
                                            { "tokenizer.json", "added_tokens" } };
    struct error ignored; /* it is served as it is, and its loader will say what is wrong with it */
    uint64_t count = 0;
    for (size_t i = 0; !count && i < COUNT_OF(lists); i++) {
        const char *path = folder_file(tokenizer, lists[i][0]);
        CLEANUP(json_free) cJSON *settings = path ? json_load(&model->files, path, &ignored) : NULL;
        const cJSON *token;
        cJSON_ArrayForEach (token, json_get(settings, lists[i][1])) {
            uint64_t id;
            if (!text_match(token->string, "#", &id))
                id = (uint64_t)json_integer(json_get(token, "id"), -1);
            count = max_u64(count, id + 1);
        }
    }
    return count;
}

bool native_config_keep_tokens(struct model *model, const struct folder *tokenizer, struct error *error)
{
    uint64_t rows = padded_rows(model->trained),
             stated = (uint64_t)json_integer(json_get(model->config, "vocab_size"), 0);
    uint64_t tokens = model->config && stated < rows ? count_tokens(model, tokenizer) : 0;
    return tokens <= stated || set_vocabulary(model->trained, model->config, min_u64(tokens, rows),
                                              "to hold the tokenizer's added tokens", error);
}
