/* PEFT adapts an embedding and the head that is tied to it separately, so the merged model needs both. */
#include "transform/adapter/adapter.h"

#include "base/text.h"
#include "container/json.h"
#include "transform/config.h"
#include "transform/hub/tie_pairs.h"

static const char *const embeddings[] = { "*embed_tokens.weight",    "*wte.weight",
                                          "*word_embeddings.weight", "*embed_in.weight",
                                          "*shared.weight",          "*backbone.embeddings.weight",
                                          "*tok_embeddings.weight",  "*tokens_embed.weight",
                                          "transformer.w.weight",    NULL };

bool adapter_names_a_table(const char *name)
{
    static const char *const heads[] = { "*lm_head.weight", "*embed_out.weight", "*.proj_out.weight", NULL };
    return text_match_any(name, embeddings) || text_match_any(name, heads);
}

static const struct tensor *find_embedding(const struct catalog *merged)
{
    vector_each (tensor, &merged->tensors)
        if (text_match_any((*tensor)->name, embeddings) && (*tensor)->values->shape.rank == 2)
            return *tensor;
    return NULL;
}

static bool declares_ties(const cJSON *config)
{
    const cJSON *setting = json_get(config, "tie_word_embeddings");
    setting = setting ? setting : json_get(json_get(config, "text_config"), "tie_word_embeddings");
    return setting ? cJSON_IsTrue(setting) : config_ties_by_default(config);
}

struct tables {
    const struct tensor *changed; /* the first that the adapter changed */
    size_t count;
    bool has_unchanged_from_base;
    bool has_changed_embedding;
};

/* Heads go by many names, but one that is tied has the embedding's shape and lies in no numbered layer. */
static struct tables find_tables(const struct catalog *merged, const struct tensor *embedding)
{
    struct tables tables = { 0 };
    vector_each (each, &merged->tensors) {
        const struct tensor *tensor = *each;
        if (!shape_equals(&tensor->values->shape, &embedding->values->shape) ||
            text_match(tensor->name, "*.#.*", NULL))
            continue;
        tables.count++;
        tables.has_unchanged_from_base |= tensor->is_from_base && !tensor->is_own_parameter;
        tables.changed = tables.changed || !tensor->is_own_parameter ? tables.changed : tensor;
        tables.has_changed_embedding |= tensor->is_own_parameter && text_match_any(tensor->name, embeddings);
    }
    return tables;
}

static bool check_untieable(const struct adapter *adapter, const struct tables *tables, const cJSON *config,
                            struct error *error)
{
    const char *name = tables->changed->name;
    bool is_tied = declares_ties(config);
    /* T5 also scales its output by that setting, and the stacks share their embedding whatever it says. */
    if (cJSON_IsTrue(json_get(config, "is_encoder_decoder")) && (is_tied || tables->has_changed_embedding))
        return adapter_refuse(error, "the adapter changes %s, and an encoder-decoder cannot untie that",
                              name);
    if (is_tied && tables->count < 2 && !adapter_replaces_head(adapter))
        return adapter_refuse(
            error, "the adapter changes %s, and the name of the head that was tied to it is not known", name);
    return !is_tied || !tables->has_unchanged_from_base ||
           !cJSON_IsTrue(json_get(adapter->settings, "ensure_weight_tying")) ||
           adapter_refuse(
               error, "ensure_weight_tying is set, but of two tied weights only %s was saved changed", name);
}

/* For the ties that only the class knows of. A sample of the values could miss what the adapter changed. */
static bool keep_pairs_apart(const struct catalog *merged, cJSON *config, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    tie_pair_list pairs = { 0 };
    if (!tie_pairs_find(&pairs, merged, config, &scratch, error))
        return false;
    vector_each (pair, &pairs)
        if (pair->copy && pair->original &&
            (pair->copy->is_own_parameter || pair->original->is_own_parameter))
            pair->copy->is_own_parameter = pair->original->is_own_parameter = true;
    return true;
}

bool adapter_untie(const struct adapter *adapter, struct catalog *merged, cJSON *config, struct error *error)
{
    const struct tensor *embedding = find_embedding(merged);
    struct tables tables = embedding ? find_tables(merged, embedding) : (struct tables){ 0 };
    if (!config || !tables.changed)
        return !config || keep_pairs_apart(merged, config, error);
    if (!check_untieable(adapter, &tables, config, error))
        return false;
    if (!declares_ties(config))
        return keep_pairs_apart(merged, config, error);
    cJSON *text = json_get(config, "text_config");
    return json_set(config, "tie_word_embeddings", cJSON_CreateFalse(), error) &&
           (!cJSON_IsObject(text) || json_set(text, "tie_word_embeddings", cJSON_CreateFalse(), error)) &&
           catalog_note(
               merged,
               arena_format(merged->arena, error,
                            "The adapter changes %s, so the embedding and the head are no longer tied.",
                            tables.changed->name),
               error);
}
