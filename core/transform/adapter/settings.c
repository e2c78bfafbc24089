/* adapter_config.json: what can stand in for it, and what in it rules out a fold. */
#include "transform/adapter/adapter.h"

#include "base/text.h"
#include "container/json.h"

#include <math.h>
#include <string.h>

struct inference {
    const struct adapter *adapter;
    cJSON *targets, *ranks, *copies;
    bool is_rank_recorded;
    struct map copied; /* the paths in `copies` */
    struct arena *scratch;
    struct error *error;
};

/* A module as PEFT's settings name it: without the prefix or the final dot. */
static const char *inner_path(const struct inference *inference, const char *start, size_t size)
{
    size_t skipped = text_after(start, inference->adapter->prefix) ? strlen(inference->adapter->prefix) : 0;
    return arena_string(inference->scratch, start + skipped, size > skipped ? size - skipped - 1 : 0,
                        inference->error);
}

static bool infer_target(struct inference *inference, const char *module, const struct array *down)
{
    cJSON *settings = inference->adapter->settings;
    struct error *error = inference->error;
    const char *path = inner_path(inference, module, strlen(module));
    int64_t rank = down && down->shape.rank ? (int64_t)down->shape.dims[0] : 0;
    if (!path || !json_append(inference->targets, json_create_text(path), error) ||
        (!json_get(settings, "r") && !json_add(settings, "r", json_create_integer(rank), error)))
        return false;
    return inference->is_rank_recorded || rank == json_integer(json_get(settings, "r"), 0) ||
           json_add(inference->ranks, path, json_create_integer(rank), error);
}

static bool infer_copy(struct inference *inference, const char *start, size_t size)
{
    const char *path = inner_path(inference, start, size);
    return path && (map_get(&inference->copied, path) ||
                    (map_put(&inference->copied, inference->scratch, path, path, inference->error) &&
                     json_append(inference->copies, json_create_text(path), inference->error)));
}

static bool infer_from(struct inference *inference, const struct tensor *tensor)
{
    cJSON *settings = inference->adapter->settings;
    struct peft_name parts;
    if (!peft_name_parse(tensor->name, &parts, inference->scratch, inference->error))
        return false;
    switch (parts.role) {
    case PEFT_DOWN:
    case PEFT_EMBEDDING_DOWN:
        return infer_target(inference, parts.module, tensor->values);
    case PEFT_UP:
        return !text_equals(parts.leaf, "bias") ||
               json_set(settings, "lora_bias", cJSON_CreateTrue(), inference->error);
    case PEFT_MAGNITUDES:
        return json_set(settings, "use_dora", cJSON_CreateTrue(), inference->error);
    case PEFT_TRAINED_COPY:
        return infer_copy(inference, parts.module, strlen(parts.module));
    case PEFT_PLAIN: /* PEFT saves a whole weight only if the base model's will not do */
        return !adapter_is_in_file_form(inference->adapter) || !text_ends_with(tensor->name, ".weight") ||
               infer_copy(inference, tensor->name, strlen(tensor->name) - strlen("weight"));
    case PEFT_FOREIGN:
        return json_set(settings, "peft_type", cJSON_CreateNull(), inference->error);
    default:
        return true;
    }
}

bool adapter_infer_settings(struct adapter *adapter, const struct catalog *catalog, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    cJSON *settings = adapter->settings;
    struct inference inference = { .adapter = adapter,
                                   .is_rank_recorded = json_get(settings, "r") != NULL,
                                   .scratch = &scratch,
                                   .error = error };
    if (!json_set(settings, "peft_type", cJSON_CreateString("LORA"), error) ||
        !json_set(settings, "target_modules", inference.targets = cJSON_CreateArray(), error) ||
        !json_set(settings, "rank_pattern", inference.ranks = cJSON_CreateObject(), error) ||
        !json_set(settings, "modules_to_save", inference.copies = cJSON_CreateArray(), error))
        return false;
    vector_each (tensor, &catalog->tensors)
        if (!infer_from(&inference, *tensor))
            return false;
    return (inference.copies->child || json_set(settings, "modules_to_save", cJSON_CreateNull(), error)) &&
           (inference.targets->child || json_set(settings, "peft_type", cJSON_CreateNull(), error));
}

static bool is_lora(const struct adapter *adapter)
{
    return text_equals(json_text(adapter->settings, "peft_type"), "LORA");
}

bool adapter_check_scaling(const struct adapter *adapter, struct error *error)
{
    if (!json_text(adapter->settings, "peft_type")) {
        error_set(error, ERROR_UNSUPPORTED,
                  "its adapter is not a plain PEFT LoRA, and no file says what it is");
        return error_hint(error, "Give --adapter-config the run's adapter_config.json.");
    }
    /* verl's merger has written 0 where it did not know. */
    double alpha = json_real(json_get(adapter->settings, "lora_alpha"), 0);
    if (!is_lora(adapter) || (alpha != 0 && isfinite(alpha)))
        return true;
    error_set(error, ERROR_UNSUPPORTED, "no file records the LoRA adapter's alpha, which sets its strength");
    return error_hint(error, ADAPTER_ALPHA_HINT);
}

static bool check_method(const struct adapter *adapter, struct error *error)
{
    const char *method = json_text(adapter->settings, "peft_type");
    return is_lora(adapter) ||
           adapter_refuse(error, "its adapter is %.100s, and only LoRA can join the base model",
                          method ? method : "not a plain PEFT LoRA");
}

bool adapter_check_foldable(const struct adapter *adapter, struct error *error)
{
    /* PEFT adds each new variant as a use_ flag or a _config, so one that is not known here is refused. */
    static const char *const variants[] = { "lora_bias",
                                            "target_parameters",
                                            "trainable_token_indices",
                                            "layer_replication",
                                            "alora_invocation_tokens",
                                            "use_*",
                                            "*_config",
                                            NULL };
    static const char *const harmless[] = { "use_rslora",   "use_dora",       "eva_config", "loftq_config",
                                            "corda_config", "runtime_config", NULL };
    if (adapter->names.count > 1)
        return adapter_refuse(
            error, "has %zu adapters, such as %s and %s, and the files do not say how they combine",
            adapter->names.count, adapter->names.items[0], adapter->names.items[1]);
    const cJSON *setting;
    cJSON_ArrayForEach (setting, adapter->settings)
        if (text_match_any(setting->string, variants) && !text_match_any(setting->string, harmless) &&
            json_is_on(setting))
            return adapter_refuse(error, "its adapter uses %.100s, so a plain fold would be wrong",
                                  setting->string);
    return check_method(adapter, error) && adapter_check_scaling(adapter, error);
}

bool adapter_check_base_unchanged(const struct adapter *adapter, struct error *error)
{
    static const char *const harmless[] = { "gaussian", "Gaussian", "eva", "orthogonal", NULL };
    static const char *const reshaping[] = { "layer_replication", "target_parameters",
                                             "trainable_token_indices" };
    const char *initialization = json_text(adapter->settings, "init_lora_weights");
    if (initialization && !text_match_any(initialization, harmless))
        return adapter_refuse(error,
                              "init_lora_weights is %.100s, which changed the base weights before "
                              "training, and the changed ones were not saved",
                              initialization);
    for (size_t i = 0; i < COUNT_OF(reshaping); i++)
        if (json_is_on(json_get(adapter->settings, reshaping[i])))
            return adapter_refuse(error, "its adapter uses %s, which rearranges the base model",
                                  reshaping[i]);
    return check_method(adapter, error);
}

bool adapter_check_unquantized(const cJSON *config, struct error *error)
{
    return !json_is_on(json_get(config, "quantization_config")) ||
           adapter_refuse(error, "the base model is quantized, and a quantized weight cannot take a fold");
}

bool adapter_replaces_head(const struct adapter *adapter)
{
    static const char *const tasks[] = { "SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS", NULL };
    return text_match_any(json_text(adapter->settings, "task_type"), tasks);
}
