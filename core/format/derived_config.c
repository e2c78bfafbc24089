#include "format/derived_config.h"

#include "base/text.h"
#include "container/json.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static const char *const fact_keys[] = {
    [FACT_ZERO_CENTRED_NORMS] = "_zero_centred_norms",
    [FACT_PADDING_UNIT] = "_padding_unit",
    [FACT_TRUE_VOCABULARY] = "_true_vocabulary",
    [FACT_LACKS] = "_lacks",
    [FACT_CAVEAT] = "_caveat",
    [FACT_BASE_MODEL] = "_base_model",
    [FACT_TOKENIZER] = "_tokenizer",
};

struct derived_config derived_config_new(struct error *error)
{
    return (struct derived_config){ .json = cJSON_CreateObject(), .error = error };
}

void derived_config_destroy(struct derived_config *config)
{
    json_free(&config->json);
}

void derived_config_set(struct derived_config *config, const char *key, cJSON *item)
{
    config->has_failed |= !json_set(config->json, key, item, config->error);
}

void derived_config_set_fact(struct derived_config *config, enum derived_fact fact, cJSON *item)
{
    derived_config_set(config, fact_keys[fact], item);
}

void derived_config_set_size(struct derived_config *config, const char *key, uint64_t size)
{
    if (size)
        derived_config_set(config, key, json_create_integer((int64_t)size));
}

void derived_config_lacks(struct derived_config *config, const char *format, ...)
{
    char reason[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    derived_config_set_fact(config, FACT_LACKS, json_create_text(reason));
}

void derived_config_set_class(struct derived_config *config, const char *model_type, const char *class_name)
{
    derived_config_set(config, "architectures", cJSON_CreateStringArray(&class_name, 1));
    derived_config_set(config, "model_type", cJSON_CreateString(model_type));
    derived_config_set(config, "hidden_act", cJSON_CreateString("silu"));
    /* Left out, these would default to the ids of some other tokenizer. */
    derived_config_set(config, "bos_token_id", cJSON_CreateNull());
    derived_config_set(config, "eos_token_id", cJSON_CreateNull());
}

void derived_config_set_rope(struct derived_config *config, double theta, const char *type, double factor)
{
    CLEANUP(derived_config_destroy) struct derived_config rope = derived_config_new(config->error);
    bool is_scaled = !text_equals(type, "default");
    derived_config_set(&rope, "rope_type", cJSON_CreateString(type));
    if (is_scaled)
        derived_config_set(&rope, "factor", json_create_real(factor));
    if (text_equals(type, "llama3")) {
        /* Constants in the code of both Meta and Megatron. */
        derived_config_set(&rope, "low_freq_factor", json_create_real(1));
        derived_config_set(&rope, "high_freq_factor", json_create_real(4));
        derived_config_set(&rope, "original_max_position_embeddings", json_create_integer(8192));
    }
    if (is_scaled)
        derived_config_set(config, "rope_scaling", cJSON_Duplicate(rope.json, true));
    derived_config_set(config, "rope_theta", json_create_real(theta));
    derived_config_set(&rope, "rope_theta", json_create_real(theta));
    derived_config_set(config, "rope_parameters", cJSON_Duplicate(rope.json, true));
    config->has_failed |= rope.has_failed;
}

bool derived_config_store(const struct derived_config *config, struct catalog *catalog, const char *origin)
{
    catalog->derived_config_origin = origin;
    return !config->has_failed &&
           (catalog->derived_config = json_print(config->json, false, catalog->arena, config->error));
}

bool derived_config_give_up(struct catalog *catalog, const char *reason, struct error *error)
{
    catalog->is_untranslated = true;
    return reason &&
           catalog_note(catalog,
                        arena_format(catalog->arena, error,
                                     "The tensors keep their trained names, and there is no config.json: %s.",
                                     reason),
                        error);
}

cJSON *derived_config_parse(const struct catalog *catalog, struct error *error)
{
    const char *text = catalog->derived_config ? catalog->derived_config : "{}";
    return json_parse(text, strlen(text), error);
}

const cJSON *derived_config_fact(const cJSON *derived, enum derived_fact fact)
{
    return json_get(derived, fact_keys[fact]);
}

void derived_config_remove_facts(cJSON *derived)
{
    for (size_t i = 0; i < COUNT_OF(fact_keys); i++)
        cJSON_DeleteItemFromObjectCaseSensitive(derived, fact_keys[i]);
}
