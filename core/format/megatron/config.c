/* From Megatron's settings to the config.json of the class of transformers that computes the same. */
#include "format/megatron/settings.h"

#include "base/text.h"
#include "format/derived_config.h"

#include <stdio.h>

/* With any of these on, none of the classes below is the model. */
static const char *const foreign_switches[] = {
    "activation_func_clamp_value",
    "apply_residual_connection_post_layernorm",
    "attention_output_gate",
    "enable_mhc_connections",
    "experimental_attention_variant",
    "glu_linear_offset",
    "heterogeneous_block_specs",
    "heterogeneous_layers_config_path",
    "is_hybrid_model",
    "moe_apply_probs_on_input",
    "moe_latent_size",
    "moe_router_enable_expert_bias",
    "moe_router_group_topk",
    "mtp_num_layers",
    "multi_latent_attention",
    "no_rope_freq",
    "qk_l2_norm",
    "rotary_interleaved",
    "softmax_scale",
    "use_mup",
};

/* And these must be absent, or 1. */
static const char *const unit_factors[] = { "rotary_percent", "moe_router_topk_scaling_factor" };

/* And these absent, or one of the patterns. */
static const struct {
    const char *key, *allowed[4];
} choices[] = {
    { "normalization", { "RMSNorm" } },
    { "position_embedding_type", { "rope", "yarn" } },
    { "activation_func", { "*silu" } },
    { "softmax_type", { "vanilla" } },
    { "moe_router_score_function", { "softmax" } },
    { "moe_router_load_balancing_type", { "*aux_loss", "none" } },
};

/* The first whose switches are all on. */
static const struct hub_class {
    const char *model_type, *name;
    const char *switches[2];
    const char *experts_key, *expert_width_key;
    bool has_window;
} classes[] = {
    { "qwen2_moe",
      "Qwen2MoeForCausalLM",
      { "num_experts", "moe_shared_expert_intermediate_size" },
      "num_experts",
      "moe_intermediate_size",
      false },
    { "qwen3_moe",
      "Qwen3MoeForCausalLM",
      { "num_experts", "qk_layernorm" },
      "num_experts",
      "moe_intermediate_size",
      false },
    { "mixtral", "MixtralForCausalLM", { "num_experts" }, "num_local_experts", "intermediate_size", true },
    { "qwen3", "Qwen3ForCausalLM", { "qk_layernorm" }, NULL, NULL, false },
    { "llama", "LlamaForCausalLM", { "add_bias_linear" }, NULL, NULL, false },
    { "qwen2", "Qwen2ForCausalLM", { "add_qkv_bias" }, NULL, NULL, false },
    { "mistral", "MistralForCausalLM", { "window_size" }, NULL, NULL, true },
    { "llama", "LlamaForCausalLM", { NULL }, NULL, NULL, false },
};

static const char *const copied_sizes[][2] = {
    { "hidden_size", "hidden_size" },
    { "num_hidden_layers", "num_layers" },
    { "num_attention_heads", "num_attention_heads" },
    { "head_dim", "kv_channels" },
    { "intermediate_size", "ffn_hidden_size" },
    { "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size" },
    { "max_position_embeddings", "max_position_embeddings" },
};

static const char *find_foreign_setting(const struct settings *settings)
{
    for (size_t i = 0; i < COUNT_OF(foreign_switches); i++)
        if (settings_is_on(settings, foreign_switches[i]))
            return foreign_switches[i];
    for (size_t i = 0; i < COUNT_OF(unit_factors); i++)
        if (json_real(settings_get(settings, unit_factors[i]), 1) != 1)
            return unit_factors[i];
    for (size_t i = 0; i < COUNT_OF(choices); i++) {
        const char *choice = settings_text(settings, choices[i].key);
        if (choice && !text_match_any(choice, choices[i].allowed))
            return choices[i].key;
    }
    return settings_is_on(settings, "swiglu") ? NULL : "swiglu";
}

static const struct hub_class *choose_class(const struct settings *settings)
{
    const struct hub_class *class = classes;
    while ((class->switches[0] && !settings_is_on(settings, class->switches[0])) ||
           (class->switches[1] && !settings_is_on(settings, class->switches[1])))
        class ++;
    return class;
}

static void derive_attention(const struct settings *settings, const struct hub_class *class,
                             struct derived_config *config)
{
    uint64_t heads = settings_size(settings, "num_attention_heads", 0);
    /* The arguments say one group even where there is no grouping. */
    bool is_grouped =
        settings->source != SETTINGS_ARGUMENTS || settings_is_on(settings, "group_query_attention");
    derived_config_set_size(config, "num_key_value_heads",
                            is_grouped ? settings_size(settings, "num_query_groups", heads) : heads);
    if (settings_is_on(settings, "add_bias_linear")) {
        derived_config_set(config, "attention_bias", cJSON_CreateTrue());
        derived_config_set(config, "mlp_bias", cJSON_CreateTrue());
    }
    if (text_equals(class->model_type, "qwen2_moe"))
        derived_config_set(config, "qkv_bias", cJSON_CreateBool(settings_is_on(settings, "add_qkv_bias")));

    int64_t tokens_back = json_integer(cJSON_GetArrayItem(settings_get(settings, "window_size"), 0), -1);
    if (tokens_back < 0 || tokens_back >= INT32_MAX)
        derived_config_set(config, "sliding_window", cJSON_CreateNull());
    else if (class->has_window && !settings_get(settings, "window_attn_skip_freq"))
        derived_config_set_size(config, "sliding_window", (uint64_t)tokens_back + 1);
    else
        derived_config_lacks(config, "ckptfs cannot state its attention window for %s", class->name);
}

/* Older providers of Bridge, and forks of Megatron-LM, scale positions under settings of their own. */
static bool has_own_rope(const struct settings *settings)
{
    return !text_equals(settings_text(settings, "position_embedding_type"), "rope") ||
           settings_is_on(settings, "scale_factor") ||
           (settings->source == SETTINGS_ARGUMENTS && settings_is_on(settings, "rope_scaling"));
}

static bool derive_rope(const struct settings *settings, struct catalog *catalog,
                        struct derived_config *config)
{
    enum { DEFAULT_LLAMA3_FACTOR = 8 };
    double theta = json_real(settings_get(settings, "rotary_base"), 10000);
    double stretch = json_real(settings_get(settings, "rotary_seq_len_interpolation_factor"), 1);
    double factor = json_real(settings_get(settings, "rope_scaling_factor"), DEFAULT_LLAMA3_FACTOR);
    bool is_llama3 = settings_is_on(settings, "use_rope_scaling");
    /* pretrain_gpt.py takes these arguments and does not always hand them to the model. Other scripts do. */
    if (settings->source == SETTINGS_ARGUMENTS &&
        (stretch != 1 || (is_llama3 && factor != DEFAULT_LLAMA3_FACTOR))) {
        derived_config_lacks(config, "its scaling of positions is in doubt");
        return catalog_note(
            catalog,
            "Megatron-LM records --rope-scaling-factor and --rotary-seq-len-interpolation-factor "
            "even where it ignores them. Check the config's rope settings against the training script.",
            config->error);
    }
    if (settings->source == SETTINGS_VERL)
        derived_config_lacks(config, "the rotary base is not recorded");
    else if (has_own_rope(settings) || (is_llama3 && stretch != 1))
        derived_config_lacks(config, "ckptfs cannot state its scaling of positions");
    else if (is_llama3)
        derived_config_set_rope(config, theta, "llama3", factor);
    else
        derived_config_set_rope(config, theta, stretch != 1 ? "linear" : "default", stretch);
    return true;
}

static cJSON *list_dense_layers(const struct catalog *catalog, uint64_t layers, struct error *error)
{
    cJSON *list = cJSON_CreateArray();
    for (uint64_t layer = 0; list && layer < min_u64(layers, catalog->tensors.count); layer++) {
        char router[64];
        snprintf(router, sizeof router, "decoder.layers.%" PRIu64 ".mlp.router.weight", layer);
        if (!catalog_find(catalog, router) && !json_append(list, json_create_integer((int64_t)layer), error))
            json_free(&list);
    }
    return list;
}

static bool derive_experts(const struct settings *settings, const struct hub_class *class,
                           struct catalog *catalog, struct derived_config *config)
{
    bool is_normalised = !settings_is_on(settings, "moe_router_pre_softmax");
    derived_config_set_size(config, class->experts_key, settings_size(settings, "num_experts", 0));
    derived_config_set_size(
        config, class->expert_width_key,
        settings_size(settings, "moe_ffn_hidden_size", settings_size(settings, "ffn_hidden_size", 0)));
    derived_config_set_size(config, "num_experts_per_tok", settings_size(settings, "moe_router_topk", 2));
    if (!text_equals(class->model_type, "mixtral")) {
        derived_config_set(config, "norm_topk_prob", cJSON_CreateBool(is_normalised));
        derived_config_set(
            config, "mlp_only_layers",
            list_dense_layers(catalog, settings_size(settings, "num_layers", 0), config->error));
        return true;
    }
    if (is_normalised)
        return true;
    derived_config_lacks(config, "Mixtral has no setting for moe_router_pre_softmax");
    return catalog_note(
        catalog,
        "It was trained with moe_router_pre_softmax, so the Hub's Mixtral will weigh its experts otherwise.",
        config->error);
}

/* Gives 0 where only a tokenizer knows. */
static uint64_t find_true_vocabulary(const struct settings *settings)
{
    uint64_t stated = settings_size(settings, "vocab_size", 0);
    if (settings->source == SETTINGS_BRIDGE || !stated)
        return stated;
    if (!text_equals(settings_text(settings, "tokenizer_type"), "NullTokenizer"))
        return 0;
    /* Before it had this setting, that tokenizer added an end-of-document token. */
    return json_get(settings->root, "null_tokenizer_eod_id") ? stated : stated + 1;
}

static void derive_vocabulary(const struct settings *settings, const struct catalog *catalog,
                              struct derived_config *config)
{
    const struct tensor *embedding = catalog_find(catalog, "embedding.word_embeddings.weight");
    uint64_t rows = embedding ? embedding->values->shape.dims[0] : 0, tokens = find_true_vocabulary(settings);
    uint64_t unit = settings_size(settings, "make_vocab_size_divisible_by", 0) *
                    settings_size(settings, "tensor_model_parallel_size", 1);
    bool is_known = tokens && tokens <= rows;
    derived_config_set_size(config, "vocab_size", is_known ? tokens : rows);
    derived_config_set_fact(config, FACT_PADDING_UNIT, json_create_integer((int64_t)unit));
    if (is_known)
        derived_config_set_fact(config, FACT_TRUE_VOCABULARY, json_create_integer((int64_t)tokens));
    else
        derived_config_set_fact(config, FACT_CAVEAT,
                                cJSON_CreateString("The size of the vocabulary is not recorded, so "
                                                   "vocab_size includes Megatron's padding rows."));

    if (settings->source == SETTINGS_ARGUMENTS)
        derived_config_set(
            config, "tie_word_embeddings",
            cJSON_CreateBool(!settings_is_on(settings, "untie_embeddings_and_output_weights")));
    else if (settings->source == SETTINGS_BRIDGE)
        derived_config_set(config, "tie_word_embeddings",
                           cJSON_CreateBool(settings_is_on(settings, "share_embeddings_and_output_weights")));
}

/* The settings describe Core's GPTModel, and code of the user's own may compute anything. */
static void check_model_code(const struct settings *settings, struct derived_config *config)
{
    static const char *const plain_providers[] = { "*.GPTModelProvider",     "*GPTModelConfig",
                                                   "*.Llama*ModelProvider*", "*.Mistral*ModelProvider*",
                                                   "*.Qwen*ModelProvider*",  NULL };
    const char *provider = settings_text(settings, "_target_");
    const cJSON *spec = cJSON_GetArrayItem(settings_get(settings, "spec"), 0);
    if (settings->source == SETTINGS_BRIDGE && provider && !text_match_any(provider, plain_providers))
        derived_config_lacks(config, "the model was built by %.120s", provider);
    if (settings->source == SETTINGS_BRIDGE && !settings_text(settings, "activation_func"))
        derived_config_lacks(config, "the activation function is not recorded");
    if (spec && !text_equals(cJSON_GetStringValue(spec), "local"))
        derived_config_lacks(config, "the layers were built by a --spec of the run's own");
}

static bool derive_class(const struct settings *settings, struct catalog *catalog,
                         struct derived_config *config)
{
    const struct hub_class *class = choose_class(settings);
    derived_config_set_class(config, class->model_type, class->name);
    for (size_t i = 0; i < COUNT_OF(copied_sizes); i++)
        derived_config_set_size(config, copied_sizes[i][0], settings_size(settings, copied_sizes[i][1], 0));
    derived_config_set(config, "rms_norm_eps",
                       json_create_real(json_real(settings_get(settings, "layernorm_epsilon"), 1e-5)));
    derived_config_set_fact(config, FACT_ZERO_CENTRED_NORMS,
                            cJSON_CreateBool(settings_is_on(settings, "layernorm_zero_centered_gamma")));
    derive_attention(settings, class, config);
    derive_vocabulary(settings, catalog, config);
    check_model_code(settings, config);
    return derive_rope(settings, catalog, config) &&
           (!class->experts_key || derive_experts(settings, class, catalog, config));
}

bool megatron_derive_config(const struct settings *settings, struct loader *loader)
{
    struct catalog *catalog = loader->catalog;
    if (settings->source == SETTINGS_NONE)
        return catalog_note(
            catalog,
            "The checkpoint records none of Megatron's settings. Hub names are right only if it "
            "was trained with SwiGLU, and without zero-centred norms or interleaved rotary embeddings.",
            loader->error);
    const char *foreign = find_foreign_setting(settings);
    if (foreign)
        return derived_config_give_up(catalog,
                                      arena_format(loader->arena, loader->error,
                                                   "no class that ckptfs knows fits its setting of %s",
                                                   foreign),
                                      loader->error);
    CLEANUP(derived_config_destroy) struct derived_config config = derived_config_new(loader->error);
    derived_config_set_fact(&config, FACT_BASE_MODEL,
                            json_create_text(settings_text(settings, "hf_model_id")));
    derived_config_set_fact(&config, FACT_TOKENIZER,
                            json_create_text(settings_text(settings, "tokenizer_model")));
    return derive_class(settings, catalog, &config) &&
           derived_config_store(&config, catalog, settings->origin);
}
