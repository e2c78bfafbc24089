/* Architectures differ too much to check every tensor, and a false alarm would lose a good config. So the
 * checks are those that hold wherever their names occur, and more for the plain decoders. */
#include "transform/config.h"

#include "base/text.h"
#include "container/json.h"

#include <stdlib.h>
#include <string.h>

static const char *const embedding_names[] = { "embed_tokens.weight", "wte.weight", "embed_in.weight",
                                               "embeddings.word_embeddings.weight", "shared.weight" };
static const char *const plain_decoders[] = { "llama",   "mistral", "qwen2",       "qwen3",
                                              "gemma",   "gemma2",  "gemma3_text", "olmo2",
                                              "granite", "smollm3", NULL };
/* tests/sweep/default_configs.py finds these. The first keep rows that vocab_size does not count. In the
 * second, the settings describe another stack than the embedding's, or count its layers otherwise. */
static const char *const padded_embeddings[] = { "mllama_text_model", "molmo2_text", "moshi",
                                                 "kyutai_speech_to_text", NULL };
static const char *const unchecked_types[] = { "csm", "csm_depth_decoder_model", "esmfold2", "dory", NULL };

struct checker {
    cJSON *config; /* the text model's */
    struct catalog *catalog;
    struct error *error;
    const struct tensor *embedding;
    size_t prefix_size; /* of the embedding's name, which the layers share */
};

static int64_t setting(const cJSON *config, const char *key, const char *other_key)
{
    return json_integer(json_get(config, key), other_key ? json_integer(json_get(config, other_key), 0) : 0);
}

/* Finds none where several tables compete, as in a model of several parts. */
static void find_embedding(struct checker *checker)
{
    vector_each (each, &checker->catalog->tensors)
        for (size_t i = 0; i < COUNT_OF(embedding_names); i++) {
            const char *name = (*each)->name;
            size_t size = strlen(name) - strlen(embedding_names[i]);
            if (!text_ends_with(name, embedding_names[i]) || (size && name[size - 1] != '.') ||
                (*each)->values->shape.rank != 2)
                continue;
            if (checker->embedding &&
                !shape_equals(&checker->embedding->values->shape, &(*each)->values->shape)) {
                checker->embedding = NULL;
                return;
            }
            checker->prefix_size = checker->embedding ? checker->prefix_size : size;
            checker->embedding = checker->embedding ? checker->embedding : *each;
        }
}

static bool check_size(const struct checker *checker, const struct tensor *tensor, unsigned dimension,
                       int64_t expected, const char *what)
{
    const struct shape *shape = &tensor->values->shape;
    return expected <= 0 || dimension >= shape->rank || shape->dims[dimension] == (uint64_t)expected ||
           error_set(checker->error, ERROR_CORRUPT, "its %s is %" PRId64 ", but %s is %s", what, expected,
                     tensor->name, shape_text(shape).text);
}

static bool check_decoder_tensor(const struct checker *checker, const struct tensor *tensor)
{
    const cJSON *config = checker->config;
    int64_t hidden = setting(config, "hidden_size", NULL) % INT32_MAX,
            heads = setting(config, "num_attention_heads", NULL) % INT32_MAX;
    int64_t head_size = json_integer(json_get(config, "head_dim"), heads ? hidden / heads : 0) % INT32_MAX;
    const struct {
        const char *suffix, *what;
        int64_t rows;
    } rules[] = {
        { "layernorm.weight", "hidden_size", hidden },
        { ".o_proj.weight", "hidden_size", hidden },
        { ".down_proj.weight", "hidden_size", hidden },
        { ".up_proj.weight", "intermediate_size", setting(config, "intermediate_size", NULL) },
        { ".q_proj.weight", "width of the attention heads", heads * head_size },
        { ".k_proj.weight", "width of the key-value heads",
          setting(config, "num_key_value_heads", NULL) % INT32_MAX * head_size },
    };
    for (size_t i = 0; i < COUNT_OF(rules); i++)
        if (text_ends_with(tensor->name, rules[i].suffix) && dtype_is_castable(tensor->values->dtype) &&
            !check_size(checker, tensor, 0, rules[i].rows, rules[i].what))
            return false;
    return true;
}

static bool check_layers(const struct checker *checker)
{
    static const char *const stacks[] = { "layers.#.*", "h.#.*", "encoder.layer.#.*" };
    const cJSON *config = checker->config;
    bool is_plain = text_match_any(json_text(config, "model_type"), plain_decoders) &&
                    !json_get(config, "auto_map") && !json_get(config, "quantization_config");
    uint64_t layers = 0, index;
    vector_each (tensor, &checker->catalog->tensors)
        for (size_t i = 0; i < COUNT_OF(stacks); i++) {
            if (strncmp((*tensor)->name, checker->embedding->name, checker->prefix_size) != 0 ||
                !text_match((*tensor)->name + checker->prefix_size, stacks[i], &index))
                continue;
            layers = max_u64(layers, index + 1);
            if (is_plain && !check_decoder_tensor(checker, *tensor))
                return false;
        }
    uint64_t stated = (uint64_t)setting(config, "num_hidden_layers", "n_layer"),
             extra = (uint64_t)setting(config, "num_nextn_predict_layers", NULL);
    bool has_one_stack = !cJSON_IsTrue(json_get(config, "is_encoder_decoder")) &&
                         !json_get(config, "num_layers") && !json_get(config, "decoder_layers");
    return !has_one_stack || !layers || !stated || layers == stated || layers == stated + extra ||
           error_set(checker->error, ERROR_CORRUPT,
                     "it has %" PRIu64 " layers, but the tensors have %" PRIu64, stated, layers);
}

static bool correct_vocabulary(const struct checker *checker, cJSON *top)
{
    struct catalog *catalog = checker->catalog;
    int64_t stated = setting(checker->config, "vocab_size", NULL),
            rows = (int64_t)checker->embedding->values->shape.dims[0];
    /* Some architectures give the embedding a few more rows than the vocabulary; their head has none. */
    vector_each (tensor, &catalog->tensors)
        if (text_ends_with((*tensor)->name, "lm_head.weight") &&
            (*tensor)->values->shape.dims[0] != (uint64_t)rows)
            return !catalog->has_guessed_shapes || check_size(checker, *tensor, 0, stated, "vocab_size");
    if (!stated || stated == rows ||
        text_match_any(json_text(checker->config, "model_type"), padded_embeddings))
        return true;
    if (catalog->has_guessed_shapes)
        return check_size(checker, checker->embedding, 0, stated, "vocab_size");
    return json_set(checker->config, "vocab_size", json_create_integer(rows), checker->error) &&
           (!json_get(top, "vocab_size") ||
            json_set(top, "vocab_size", json_create_integer(rows), checker->error)) &&
           catalog_note(catalog,
                        arena_format(catalog->arena, checker->error,
                                     "vocab_size is corrected from %" PRId64 " to %" PRId64
                                     ", the rows of %s.",
                                     stated, rows, checker->embedding->name),
                        checker->error);
}

bool config_reconcile(cJSON *config, struct catalog *catalog, struct error *error)
{
    static const char *const own_widths[] = { "embedding_size", "word_embed_proj_dim",
                                              "input_embedding_size" };
    cJSON *text = json_get(config, "text_config");
    struct checker checker = { .config = cJSON_IsObject(text) ? text : config,
                               .catalog = catalog,
                               .error = error };
    find_embedding(&checker);
    if (!checker.embedding || text_match_any(json_text(config, "model_type"), unchecked_types))
        return true;
    int64_t width =
        setting(checker.config, "hidden_size", json_get(checker.config, "n_embd") ? "n_embd" : "d_model");
    for (size_t i = 0; i < COUNT_OF(own_widths); i++)
        width = json_get(checker.config, own_widths[i]) ? 0 : width;
    return check_size(&checker, checker.embedding, 1, width, "hidden size") && check_layers(&checker) &&
           correct_vocabulary(&checker, config);
}

static bool state_dtype(cJSON *config, const char *dtype, struct error *error)
{
    if (!json_set(config, "dtype", cJSON_CreateString(dtype), error) ||
        !json_set(config, "torch_dtype", cJSON_CreateString(dtype), error))
        return false;
    cJSON *child;
    cJSON_ArrayForEach (child, config) {
        bool is_sub_config = json_get(child, "model_type") || json_get(child, "torch_dtype") ||
                             (json_get(child, "dtype") && text_ends_with(child->string, "_config")) ||
                             (cJSON_IsObject(child) && text_equals(child->string, "text_config"));
        if (is_sub_config && !text_equals(child->string, "quantization_config") &&
            !state_dtype(child, dtype, error))
            return false;
    }
    return true;
}

bool config_finish(cJSON *config, const struct catalog *served, bool is_master, struct error *error)
{
    cJSON *architecture;
    cJSON_DeleteItemFromObjectCaseSensitive(config, "transformers_weights");
    cJSON_ArrayForEach (architecture, json_get(config, "architectures")) {
        const char *name = text_after(cJSON_GetStringValue(architecture), "FSDP");
        if (name)
            memmove(architecture->valuestring, name, strlen(name) + 1);
    }
    /* A loader casts every weight to the stated type, so masters beside frozen 16-bit weights need fp32. */
    enum dtype dtype = catalog_main_dtype(served);
    vector_each (tensor, &served->tensors)
        if (is_master && (*tensor)->values->dtype == DTYPE_F32 && (*tensor)->group != NO_GROUP)
            dtype = DTYPE_F32;
    return !dtype || state_dtype(config, dtype_name(dtype, SPELLING_TORCH), error);
}

/* transformers 4 left the setting out where it was true. */
bool config_ties_by_default(const cJSON *config)
{
    const char *version = json_text(config, "transformers_version");
    return config && (!version || strtol(version, NULL, 10) < 5);
}
