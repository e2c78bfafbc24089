#include "transform/decoder.h"

#include "base/text.h"
#include "container/json.h"

enum { ATTENTION_BIASES = TRAIT_QKV_BIAS | TRAIT_OUTPUT_BIAS };

static const struct architecture {
    const char *model_type;
    unsigned traits;
    struct {
        const char *key;
        unsigned traits;
    } switches[2]; /* settings that turn traits on or off */
} architectures[] = {
    { "llama", 0, { { "attention_bias", ATTENTION_BIASES }, { "mlp_bias", TRAIT_MLP_BIAS } } },
    { "mistral", 0, { { 0 } } },
    { "mixtral", TRAIT_MIXTRAL_EXPERTS, { { 0 } } },
    { "qwen2", TRAIT_QKV_BIAS, { { 0 } } },
    { "qwen2_moe",
      TRAIT_QKV_BIAS | TRAIT_QWEN_EXPERTS | TRAIT_SHARED_EXPERT,
      { { "qkv_bias", TRAIT_QKV_BIAS } } },
    { "qwen3", TRAIT_QK_NORM, { { "attention_bias", ATTENTION_BIASES } } },
    { "qwen3_moe", TRAIT_QK_NORM | TRAIT_QWEN_EXPERTS, { { "attention_bias", ATTENTION_BIASES } } },
};

enum size { NO_SIZE, ONE, HIDDEN, VOCABULARY, QUERIES, KEYS, HEAD, MLP, EXPERTS, EXPERT, SHARED, SIZE_COUNT };
enum scope { ONCE, PER_LAYER, PER_DENSE_LAYER, PER_SPARSE_LAYER, PER_EXPERT };

static const struct slot {
    enum scope scope;
    unsigned trait;
    const char *name;
    enum size rows, columns;
} slots[] = {
    { ONCE, 0, "model.embed_tokens.weight", VOCABULARY, HIDDEN },
    { ONCE, 0, "model.norm.weight", HIDDEN, NO_SIZE },
    { ONCE, 0, "lm_head.weight", VOCABULARY, HIDDEN },
    { PER_LAYER, 0, "input_layernorm.weight", HIDDEN, NO_SIZE },
    { PER_LAYER, 0, "post_attention_layernorm.weight", HIDDEN, NO_SIZE },
    { PER_LAYER, 0, "self_attn.q_proj.weight", QUERIES, HIDDEN },
    { PER_LAYER, 0, "self_attn.k_proj.weight", KEYS, HIDDEN },
    { PER_LAYER, 0, "self_attn.v_proj.weight", KEYS, HIDDEN },
    { PER_LAYER, 0, "self_attn.o_proj.weight", HIDDEN, QUERIES },
    { PER_LAYER, TRAIT_QKV_BIAS, "self_attn.q_proj.bias", QUERIES, NO_SIZE },
    { PER_LAYER, TRAIT_QKV_BIAS, "self_attn.k_proj.bias", KEYS, NO_SIZE },
    { PER_LAYER, TRAIT_QKV_BIAS, "self_attn.v_proj.bias", KEYS, NO_SIZE },
    { PER_LAYER, TRAIT_OUTPUT_BIAS, "self_attn.o_proj.bias", HIDDEN, NO_SIZE },
    { PER_LAYER, TRAIT_QK_NORM, "self_attn.q_norm.weight", HEAD, NO_SIZE },
    { PER_LAYER, TRAIT_QK_NORM, "self_attn.k_norm.weight", HEAD, NO_SIZE },
    { PER_DENSE_LAYER, 0, "mlp.gate_proj.weight", MLP, HIDDEN },
    { PER_DENSE_LAYER, 0, "mlp.up_proj.weight", MLP, HIDDEN },
    { PER_DENSE_LAYER, 0, "mlp.down_proj.weight", HIDDEN, MLP },
    { PER_DENSE_LAYER, TRAIT_MLP_BIAS, "mlp.gate_proj.bias", MLP, NO_SIZE },
    { PER_DENSE_LAYER, TRAIT_MLP_BIAS, "mlp.up_proj.bias", MLP, NO_SIZE },
    { PER_DENSE_LAYER, TRAIT_MLP_BIAS, "mlp.down_proj.bias", HIDDEN, NO_SIZE },
    { PER_SPARSE_LAYER, TRAIT_MIXTRAL_EXPERTS, "block_sparse_moe.gate.weight", EXPERTS, HIDDEN },
    { PER_EXPERT, TRAIT_MIXTRAL_EXPERTS, "w1.weight", MLP, HIDDEN },
    { PER_EXPERT, TRAIT_MIXTRAL_EXPERTS, "w3.weight", MLP, HIDDEN },
    { PER_EXPERT, TRAIT_MIXTRAL_EXPERTS, "w2.weight", HIDDEN, MLP },
    { PER_SPARSE_LAYER, TRAIT_QWEN_EXPERTS, "mlp.gate.weight", EXPERTS, HIDDEN },
    { PER_EXPERT, TRAIT_QWEN_EXPERTS, "gate_proj.weight", EXPERT, HIDDEN },
    { PER_EXPERT, TRAIT_QWEN_EXPERTS, "up_proj.weight", EXPERT, HIDDEN },
    { PER_EXPERT, TRAIT_QWEN_EXPERTS, "down_proj.weight", HIDDEN, EXPERT },
    { PER_SPARSE_LAYER, TRAIT_SHARED_EXPERT, "mlp.shared_expert.gate_proj.weight", SHARED, HIDDEN },
    { PER_SPARSE_LAYER, TRAIT_SHARED_EXPERT, "mlp.shared_expert.up_proj.weight", SHARED, HIDDEN },
    { PER_SPARSE_LAYER, TRAIT_SHARED_EXPERT, "mlp.shared_expert.down_proj.weight", HIDDEN, SHARED },
    { PER_SPARSE_LAYER, TRAIT_SHARED_EXPERT, "mlp.shared_expert_gate.weight", ONE, HIDDEN },
};

static const struct architecture *find_architecture(const cJSON *config)
{
    for (size_t i = 0; i < COUNT_OF(architectures); i++)
        if (text_equals(json_text(config, "model_type"), architectures[i].model_type))
            return &architectures[i];
    return NULL;
}

bool decoder_is_known(const cJSON *config)
{
    return find_architecture(config) != NULL;
}

/* Gives 0 for a size that is out of range, so that products of two cannot overflow. */
static uint64_t read_size(const cJSON *config, const char *key, uint64_t otherwise)
{
    int64_t size = json_integer(json_get(config, key), (int64_t)otherwise);
    return size > 0 && size <= INT32_MAX ? (uint64_t)size : 0;
}

static unsigned read_traits(const struct architecture *architecture, const cJSON *config)
{
    unsigned traits = architecture->traits;
    for (size_t i = 0; i < COUNT_OF(architecture->switches) && architecture->switches[i].key; i++) {
        const cJSON *setting = json_get(config, architecture->switches[i].key);
        if (cJSON_IsTrue(setting))
            traits |= architecture->switches[i].traits;
        else if (cJSON_IsFalse(setting))
            traits &= ~architecture->switches[i].traits;
    }
    return traits;
}

bool decoder_read(const cJSON *config, struct decoder *decoder, struct error *error)
{
    const struct architecture *architecture = find_architecture(config);
    const char *stated = json_text(config, "model_type");
    if (!architecture)
        return error_set(error, ERROR_UNSUPPORTED, "ckptfs has no table of names for the model_type %.80s",
                         stated ? stated : "None");
    *decoder = (struct decoder){ .config = config,
                                 .model_type = architecture->model_type,
                                 .traits = read_traits(architecture, config),
                                 .layers = read_size(config, "num_hidden_layers", 0),
                                 .hidden = read_size(config, "hidden_size", 0),
                                 .heads = read_size(config, "num_attention_heads", 0),
                                 .vocabulary = read_size(config, "vocab_size", 0) };
    if (!decoder->layers || !decoder->hidden || !decoder->heads)
        return error_set(error, ERROR_CORRUPT,
                         "the config lacks num_hidden_layers, hidden_size or num_attention_heads");
    decoder->key_heads = read_size(config, "num_key_value_heads", decoder->heads);
    decoder->head_size = read_size(config, "head_dim", decoder->hidden / decoder->heads);
    if (decoder->traits & (TRAIT_MIXTRAL_EXPERTS | TRAIT_QWEN_EXPERTS))
        decoder->experts = read_size(config, "num_local_experts", read_size(config, "num_experts", 0));
    if (!decoder->head_size || !decoder->key_heads || decoder->heads % decoder->key_heads)
        return error_set(error, ERROR_CORRUPT, "the config's num_key_value_heads or head_dim is impossible");
    return true;
}

struct checker {
    const struct decoder *decoder;
    const struct catalog *hub;
    uint64_t sizes[SIZE_COUNT];
    struct arena *scratch;
    struct map placed;
    struct error *error;
};

static bool check_slot(struct checker *checker, const struct slot *slot, const char *name)
{
    const struct tensor *tensor = catalog_find(checker->hub, name);
    if (!tensor)
        return name && (text_equals(name, "lm_head.weight") ||
                        error_set(checker->error, ERROR_CORRUPT,
                                  "the config calls for %s, which the checkpoint lacks", name));
    struct shape expected = { slot->columns ? 2 : 1,
                              { checker->sizes[slot->rows], checker->sizes[slot->columns] } };
    if (!shape_equals(&tensor->values->shape, &expected))
        return error_set(checker->error, ERROR_CORRUPT, "%s is %s, where the config calls for %s", name,
                         shape_text(&tensor->values->shape).text, shape_text(&expected).text);
    /* Quantized weights mean nothing without their scales. */
    if (!dtype_is_castable(tensor->values->dtype))
        return error_set(checker->error, ERROR_UNSUPPORTED, "%s is %s, which %s does not load", name,
                         dtype_name(tensor->values->dtype, SPELLING_USER), checker->decoder->model_type);
    return map_put(&checker->placed, checker->scratch, tensor->name, tensor, checker->error);
}

/* `prefix` is NULL after a failed allocation. */
static bool check_scope(struct checker *checker, enum scope scope, const char *prefix)
{
    for (const struct slot *slot = slots; prefix && slot < slots + COUNT_OF(slots); slot++)
        if (slot->scope == scope && (slot->trait & checker->decoder->traits) == slot->trait &&
            !check_slot(checker, slot,
                        arena_format(checker->scratch, checker->error, "%s%s", prefix, slot->name)))
            return false;
    return prefix != NULL;
}

static bool check_layer(struct checker *checker, uint64_t layer, bool is_sparse)
{
    const struct decoder *decoder = checker->decoder;
    const char *prefix = arena_format(checker->scratch, checker->error, "model.layers.%" PRIu64 ".", layer);
    const char *block = decoder->traits & TRAIT_MIXTRAL_EXPERTS ? "block_sparse_moe" : "mlp";
    if (!check_scope(checker, PER_LAYER, prefix) ||
        !check_scope(checker, is_sparse ? PER_SPARSE_LAYER : PER_DENSE_LAYER, prefix))
        return false;
    for (uint64_t expert = 0; is_sparse && expert < decoder->experts; expert++)
        if (!check_scope(checker, PER_EXPERT,
                         arena_format(checker->scratch, checker->error, "%s%s.experts.%" PRIu64 ".", prefix,
                                      block, expert)))
            return false;
    return true;
}

static bool check_layers(struct checker *checker)
{
    const struct decoder *decoder = checker->decoder;
    /* A config that claims more layers than there are tensors fails before it passes this many. */
    uint64_t layers = min_u64(decoder->layers, checker->hub->tensors.count + 1);
    uint64_t step = max_u64(read_size(decoder->config, "decoder_sparse_step", 1), 1);
    bool *is_dense = arena_array(checker->scratch, layers, sizeof *is_dense, checker->error);
    if (!is_dense)
        return false;
    const cJSON *number;
    cJSON_ArrayForEach (number, json_get(decoder->config, "mlp_only_layers")) {
        uint64_t layer = (uint64_t)json_integer(number, -1);
        if (layer < layers)
            is_dense[layer] = true;
    }
    for (uint64_t layer = 0; layer < layers; layer++)
        if (!check_layer(checker, layer, decoder->experts && !is_dense[layer] && (layer + 1) % step == 0))
            return false;
    return true;
}

bool decoder_check(const struct decoder *decoder, const struct catalog *hub, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    const struct tensor *embedding = catalog_find(hub, "model.embed_tokens.weight");
    struct checker checker = {
        .decoder = decoder,
        .hub = hub,
        .sizes = { [ONE] = 1,
                   [HIDDEN] = decoder->hidden,
                   [VOCABULARY] = embedding ? embedding->values->shape.dims[0] : 0,
                   [QUERIES] = decoder->heads * decoder->head_size,
                   [KEYS] = decoder->key_heads * decoder->head_size,
                   [HEAD] = decoder->head_size,
                   [MLP] = read_size(decoder->config, "intermediate_size", 0),
                   [EXPERTS] = decoder->experts,
                   [EXPERT] = read_size(decoder->config, "moe_intermediate_size", 0),
                   [SHARED] = read_size(decoder->config, "shared_expert_intermediate_size", 0) },
        .scratch = &scratch,
        .error = error,
    };
    if (!check_scope(&checker, ONCE, "") || !check_layers(&checker))
        return false;
    vector_each (tensor, &hub->tensors)
        if (!map_get(&checker.placed, (*tensor)->name))
            return error_set(error, ERROR_CORRUPT, "the config's %s has no place for %s", decoder->model_type,
                             (*tensor)->name);
    return true;
}
