/* transformers skips multi-token-prediction layers when it loads a model, so training never sees them.
 * Servers use them for speculative decoding, and the config still says that they are there. */
#include "transform/transform.h"

#include "base/text.h"
#include "container/json.h"

static bool is_prediction_layer(const char *name, const cJSON *config)
{
    static const char *const named[] = { "mtp.*", "*.mtp.*", "mtp_*", "model.mtp_*", NULL };
    static const char *const stacks[] = { "model.layers.#.*", "model.language_model.layers.#.*",
                                          "language_model.model.layers.#.*" };
    const cJSON *text = json_get(config, "text_config") ? json_get(config, "text_config") : config;
    int64_t layers = json_integer(json_get(text, "num_hidden_layers"), 0);
    int64_t extra = json_integer(json_get(text, "num_nextn_predict_layers"),
                                 json_integer(json_get(text, "num_mtp_layers"), 0));
    uint64_t index;
    for (size_t i = 0; layers > 0 && extra > 0 && i < COUNT_OF(stacks); i++)
        if (text_match(name, stacks[i], &index))
            return index >= (uint64_t)layers && index - (uint64_t)layers < (uint64_t)extra;
    return text_match_any(name, named);
}

/* The base is this model only if it has most of these tensors, in these shapes, and no further layers. */
static bool is_same_model(const struct catalog *catalog, const struct catalog *base, const cJSON *config)
{
    size_t alike = 0;
    vector_each (source, &base->tensors) {
        const struct tensor *tensor = catalog_find(catalog, (*source)->name);
        bool is_extra = is_prediction_layer((*source)->name, config);
        if (tensor ? is_extra
                   : !is_extra && text_match((*source)->name, "*layers.#.input_layernorm.weight", NULL))
            return false;
        alike += tensor && shape_equals(&tensor->values->shape, &(*source)->values->shape);
    }
    return alike * 2 > catalog->tensors.count;
}

bool transform_add_prediction_layers(struct catalog *catalog, const cJSON *config, const struct catalog *base,
                                     struct error *error)
{
    if (!base || !config || !is_same_model(catalog, base, config))
        return true;
    size_t trained = catalog->tensors.count;
    vector_each (source, &base->tensors) {
        if (!is_prediction_layer((*source)->name, config))
            continue;
        struct tensor *tensor = catalog_add(catalog, (*source)->name, (*source)->values, error);
        if (!tensor)
            return false;
        tensor->is_from_base = true;
    }
    return catalog->tensors.count == trained ||
           catalog_note(
               catalog,
               arena_format(catalog->arena, error,
                            "%zu tensors for multi-token prediction, which were not trained, come from the "
                            "base model.",
                            catalog->tensors.count - trained),
               error);
}
