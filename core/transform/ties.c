/* Most formats store a tied weight twice and do not say so. The class says which may be tied, the config
 * whether they are, and the values must agree. */
#include "transform/transform.h"

#include "base/text.h"
#include "catalog/sample.h"
#include "container/json.h"
#include "transform/config.h"
#include "transform/hub/tie_pairs.h"

static const char setting_name[] = "tie_word_embeddings";

enum declaration {
    UNTIED,
    IMPLIED,  /* the trainer took the config to tie them, but today's loader might not */
    DECLARED, /* the loader ties them */
};

struct tier {
    struct catalog *catalog;
    const cJSON *config;
    array_reader *read;
    struct error *error;
};

static enum declaration find_declaration(const struct tier *tier, const struct tie_pair *pair)
{
    const cJSON *setting = json_get(pair->config, setting_name);
    const cJSON *text_setting = json_get(json_get(pair->config, "text_config"), setting_name);
    if (pair->tie_default == TIES_ALWAYS || cJSON_IsTrue(setting))
        return DECLARED;
    if (setting)
        return UNTIED;
    if (pair->tie_default == TIES_ON && !cJSON_IsFalse(text_setting))
        return DECLARED;
    if (text_setting)
        return cJSON_IsTrue(text_setting) || pair->tie_default == TIES_ON ? IMPLIED : UNTIED;
    return pair->config && config_ties_by_default(tier->config) ? IMPLIED : UNTIED;
}

static bool is_same_tensor(const struct tier *tier, const struct tie_pair *pair, bool *is_same)
{
    const struct tensor *copy = pair->copy, *original = pair->original;
    *is_same = copy->values == original->values;
    if (*is_same || (copy->is_own_parameter && original->is_own_parameter) ||
        copy->values->dtype != original->values->dtype ||
        !shape_equals(&copy->values->shape, &original->values->shape))
        return true;
    return array_samples_match(copy->values, original->values, tier->read, is_same, tier->error);
}

static bool untie_config(const struct tier *tier, const struct tie_pair *pair)
{
    /* T5's family also scales its output by the setting. The loader keeps apart two tensors that differ. */
    if (!pair->config || pair->tie_default == TIES_ALWAYS || json_get(pair->config, "d_kv"))
        return true;
    cJSON *text = json_get(pair->config, "text_config");
    bool unties_text = cJSON_IsObject(text) && !json_get(text, "d_kv");
    return json_set(pair->config, setting_name, cJSON_CreateFalse(), tier->error) &&
           (!unties_text || json_set(text, setting_name, cJSON_CreateFalse(), tier->error)) &&
           catalog_note(
               tier->catalog,
               arena_format(tier->catalog->arena, tier->error,
                            "The config ties %s to %s, but they were trained apart, so both are kept.",
                            pair->copy->name, pair->original->name),
               tier->error);
}

/* Another pair may have restored the name already. */
static bool restore_name(const struct tier *tier, struct tie_pair *pair)
{
    struct tensor **missing = pair->copy ? &pair->original : &pair->copy;
    const struct tensor *present = pair->copy ? pair->copy : pair->original;
    if ((*missing = catalog_find(tier->catalog, pair->missing_name)))
        return true;
    if (!(*missing = catalog_add_like(tier->catalog, pair->missing_name, present, tier->error)))
        return false;
    tensor_tie(*missing, present);
    return true;
}

/* Leaves `copy` NULL unless the two are one tensor. */
static bool check_pair(const struct tier *tier, struct tie_pair *pair, enum declaration declaration)
{
    bool is_same = false;
    if (declaration != UNTIED &&
        ((pair->missing_name && !restore_name(tier, pair)) || !is_same_tensor(tier, pair, &is_same)))
        return false;
    if (!is_same && find_declaration(tier, pair) == DECLARED && !untie_config(tier, pair))
        return false;
    pair->copy = is_same ? pair->copy : NULL;
    return true;
}

static bool tie_pair(const struct tier *tier, const struct tie_pair *pair, enum declaration declaration)
{
    struct tensor *copy = pair->copy, *original = pair->original;
    /* The optimizer may know the parameter by either name. */
    if (original->group == NO_GROUP) {
        original->group = copy->group;
        original->position = copy->position;
    }
    original->state = original->state ? original->state : copy->state;
    original->tied_to = text_equals(original->tied_to, copy->name) ? NULL : original->tied_to;
    tensor_tie(copy, original);
    copy->is_restored_on_load = declaration != UNTIED;
    return declaration != IMPLIED || json_set(pair->config, setting_name, cJSON_CreateTrue(), tier->error);
}

bool transform_find_ties(struct catalog *catalog, cJSON *config, array_reader *read, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct tier tier = { catalog, config, read, error };
    tie_pair_list pairs = { 0 };
    if (!config)
        return true;
    if (!tie_pairs_find(&pairs, catalog, config, &scratch, error))
        return false;
    vector_each (tensor, &catalog->tensors)
        (*tensor)->is_restored_on_load = false;
    /* One pair that differs unties the config, and then the loader restores none of the others. */
    vector_each (pair, &pairs)
        if (!check_pair(&tier, pair, find_declaration(&tier, pair)))
            return false;
    vector_each (pair, &pairs)
        if (pair->copy && !tie_pair(&tier, pair, find_declaration(&tier, pair)))
            return false;
    return true;
}
