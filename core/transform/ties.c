/* Most formats store a tied weight twice and do not say so. The config says which are tied. */
#include "transform/transform.h"

#include "base/text.h"
#include "catalog/sample.h"
#include "container/json.h"

#include <stdlib.h>

static const char *const embeddings[] = { "*shared.weight",          "*embed_tokens.weight", "*wte.weight",
                                          "*word_embeddings.weight", "*embed_in.weight",     NULL };
static const char *const shared_embedding[] = { "*shared.weight", NULL };
static const char *const head_biases[] = { "*predictions.bias", "*lm_head.bias", NULL };

static const struct rule {
    const char *copy;
    const char *const *originals; /* the first that the model has */
    bool is_unconditional;
} rules[] = {
    { "*encoder.embed_tokens.weight", shared_embedding, true },
    { "*decoder.embed_tokens.weight", shared_embedding, true },
    { "*lm_head.weight", embeddings, false },
    { "*embed_out.weight", embeddings, false },
    { "*predictions.decoder.weight", embeddings, false },
    { "*predictions.decoder.bias", head_biases, false },
    { "*lm_head.decoder.weight", embeddings, false },
    { "*lm_head.decoder.bias", head_biases, false },
};

static struct tensor *find_match(const struct catalog *catalog, const char *pattern)
{
    vector_each (tensor, &catalog->tensors)
        if (text_match((*tensor)->name, pattern, NULL))
            return *tensor;
    return NULL;
}

static bool declares_ties(const cJSON *config)
{
    const cJSON *setting = json_get(config, "tie_word_embeddings");
    setting = setting ? setting : json_get(json_get(config, "text_config"), "tie_word_embeddings");
    /* transformers 4 left the setting out where it was true. */
    const char *version = json_text(config, "transformers_version");
    return setting ? cJSON_IsTrue(setting) : !version || strtol(version, NULL, 10) < 5;
}

static bool is_same_tensor(const struct tensor *copy, const struct tensor *original, array_reader *read,
                           bool *is_same, struct error *error)
{
    *is_same = copy->values == original->values;
    if (*is_same || (copy->is_own_parameter && original->is_own_parameter) ||
        copy->values->dtype != original->values->dtype ||
        !shape_equals(&copy->values->shape, &original->values->shape))
        return true;
    return array_samples_match(copy->values, original->values, read, is_same, error);
}

static bool untie_config(struct catalog *catalog, cJSON *config, const struct tensor *copy,
                         const struct tensor *original, struct error *error)
{
    cJSON *text = json_get(config, "text_config");
    return json_set(config, "tie_word_embeddings", cJSON_CreateFalse(), error) &&
           (!cJSON_IsObject(text) || json_set(text, "tie_word_embeddings", cJSON_CreateFalse(), error)) &&
           catalog_note(
               catalog,
               arena_format(catalog->arena, error,
                            "The config ties %s to %s, but they were trained apart, so both are kept.",
                            copy->name, original->name),
               error);
}

bool transform_find_ties(struct catalog *catalog, cJSON *config, array_reader *read, struct error *error)
{
    for (const struct rule *rule = rules; config && rule < rules + COUNT_OF(rules); rule++) {
        struct tensor *copy = find_match(catalog, rule->copy), *original = NULL;
        for (const char *const *pattern = rule->originals; copy && *pattern && !original; pattern++)
            original = find_match(catalog, *pattern);
        bool is_same;
        if (!original || !(rule->is_unconditional || declares_ties(config)))
            continue;
        if (!is_same_tensor(copy, original, read, &is_same, error) ||
            (!is_same && !rule->is_unconditional && !untie_config(catalog, config, copy, original, error)))
            return false;
        if (!is_same)
            continue;
        original->group = original->group == NO_GROUP ? copy->group : original->group;
        original->tied_to = text_equals(original->tied_to, copy->name) ? NULL : original->tied_to;
        tensor_tie(copy, original);
        copy->is_restored_on_load = true;
    }
    return true;
}

bool transform_drop_ties(struct catalog *catalog, bool has_config, struct error *error)
{
    vector_each (tensor, &catalog->tensors)
        if ((*tensor)->tied_to && (!has_config || (*tensor)->is_restored_on_load))
            (*tensor)->name = NULL;
    return catalog_reindex(catalog, error);
}
