/* Folds each LoRA into the weight that it wraps, and takes PEFT's wrappers out of the names. */
#include "transform/adapter/adapter.h"

#include "base/text.h"
#include "container/json.h"

#include <string.h>

struct merger {
    const struct adapter *adapter;
    struct catalog *catalog;
    const cJSON *config;
    struct arena *scratch;
    struct error *error;
    lora_list loras;
    bool has_upright_layers, has_transposed_layers; /* among those whose shapes tell */
};

static bool fits(const struct array *weight, const struct lora *lora, bool is_transposed)
{
    const struct shape *down = &lora->down->values->shape, *up = &lora->up->values->shape;
    return shape_equals(&weight->shape, is_transposed ? SHAPE(down->dims[1], up->dims[0])
                                                      : SHAPE(up->dims[0], down->dims[1]));
}

static bool survey_layers(struct merger *merger)
{
    vector_each (each, &merger->loras) {
        const struct lora *lora = *each;
        const struct tensor *weight = adapter_find_weight(merger->catalog, lora->module);
        if (!weight)
            return adapter_refuse(merger->error, "%s has no plain weight to be folded into",
                                  lora->down->name);
        bool is_upright = fits(weight->values, lora, false), is_transposed = fits(weight->values, lora, true);
        merger->has_upright_layers |= is_upright && !is_transposed;
        merger->has_transposed_layers |= is_transposed && !is_upright && !lora->is_embedding;
    }
    return true;
}

/* PEFT goes by each layer's class, and then saves as fan_in_fan_out whatever the last layer needed. So for a
 * square weight, the architecture is the better witness. */
static bool orient_square(const struct merger *merger, const struct lora *lora, bool *is_transposed)
{
    static const char *const conv1d_models[] = { "gpt2", "openai-gpt",   "imagegpt", "decision_transformer",
                                                 "clvp", "clvp_decoder", NULL };
    static const char *const conv1d_layers[] = { "*.c_attn.", "*.q_attn.", "*.c_proj.", "*.c_fc.", NULL };
    const char *type = json_text(merger->config, "model_type");
    const cJSON *stated = json_get(merger->adapter->settings, "fan_in_fan_out");
    bool is_named_so = text_match_any(lora->module, conv1d_layers);
    if (type && !json_get(merger->config, "auto_map") && !json_get(merger->config, "decoder")) {
        *is_transposed = is_named_so && text_match_any(type, conv1d_models);
        return true;
    }
    *is_transposed = stated ? cJSON_IsTrue(stated) : merger->has_transposed_layers;
    bool is_contradicted = *is_transposed ? merger->has_upright_layers : merger->has_transposed_layers;
    bool has_witness = *is_transposed || !is_named_so || merger->has_upright_layers;
    return (has_witness && !is_contradicted) ||
           adapter_refuse(merger->error,
                          "%sweight is square, and nothing shows whether it is stored transposed "
                          "(fan_in_fan_out)",
                          lora->module);
}

static bool fold_layer(struct merger *merger, const struct lora *lora, float scale)
{
    struct tensor *weight = adapter_find_weight(merger->catalog, lora->module);
    struct low_rank_update update = { lora->down->values, lora->up->values,
                                      lora->magnitudes ? lora->magnitudes->values : NULL, scale,
                                      lora->is_embedding || fits(weight->values, lora, true) };
    if (!dtype_is_castable(weight->values->dtype))
        return adapter_refuse(merger->error, "%s is %s: a quantized weight cannot take a fold", weight->name,
                              dtype_name(weight->values->dtype, SPELLING_USER));
    if (!lora->is_embedding && update.is_transposed && fits(weight->values, lora, false) &&
        !orient_square(merger, lora, &update.is_transposed))
        return false;
    if (!(weight->values = array_fold(weight->values, &update, merger->catalog->arena, merger->error)))
        return error_prefix(merger->error, "%s", weight->name) ||
               error_hint(
                   merger->error,
                   "Check that the base model is the adapter's, and not quantized.\n" ADAPTER_VIEW_HINT);
    weight->working_copy = NULL;
    weight->tied_to = NULL;
    weight->group = lora->down->group;
    weight->is_own_parameter = true;
    return true;
}

/* A tie holds only between tensors that the adapter left alone. */
static void break_ties(struct catalog *catalog)
{
    vector_each (tensor, &catalog->tensors) {
        const struct tensor *original = catalog_find(catalog, (*tensor)->tied_to);
        if (!original || !original->name || original->values != (*tensor)->values)
            (*tensor)->tied_to = NULL;
    }
}

static bool check_leftover(const struct merger *merger, const struct tensor *tensor,
                           const struct peft_name *parts)
{
    if (parts->role == PEFT_BASE_LAYER && !text_equals(parts->leaf, "bias") && !tensor->is_own_parameter)
        return adapter_refuse(merger->error,
                              "%s is not the plain weight of a layer with a LoRA: the layer is "
                              "quantized, or of a kind that ckptfs does not fold",
                              tensor->name);
    return parts->role != PEFT_PLAIN || !peft_name_find(tensor->name, merger->adapter->names.items[0]) ||
           !text_equals(merger->adapter->names.items[0], PEFT_DEFAULT_NAME) ||
           adapter_refuse(merger->error, "%s belongs to the adapter, but not to a LoRA", tensor->name);
}

static bool unwrap(const struct merger *merger, struct tensor *tensor)
{
    const struct adapter *adapter = merger->adapter;
    struct arena *arena = merger->catalog->arena;
    struct peft_name parts;
    if (!peft_name_parse(tensor->name, &parts, merger->scratch, merger->error) ||
        !check_leftover(merger, tensor, &parts))
        return false;
    if (parts.role == PEFT_ORIGINAL || peft_role_is_lora(parts.role)) {
        tensor->name = NULL;
        return true;
    }
    tensor->is_own_parameter |= parts.role == PEFT_TRAINED_COPY;
    const char *name = peft_name_target(&parts, merger->scratch, merger->error);
    const char *inner = text_after(name, adapter->prefix);
    if (!inner)
        return name && (tensor->name = arena_string(arena, name, strlen(name), merger->error));
    const char *hub_name = map_get(&adapter->hub_names, inner);
    tensor->name = arena_format(arena, merger->error, "%.*s%s", (int)adapter->wrapper_size, adapter->prefix,
                                hub_name ? hub_name : inner);
    return tensor->name != NULL;
}

bool adapter_merge(const struct adapter *adapter, struct catalog *catalog, const cJSON *config,
                   struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct merger merger = {
        .adapter = adapter, .catalog = catalog, .config = config, .scratch = &scratch, .error = error
    };
    if (!adapter_list_loras(catalog, &merger.loras, &scratch, error) || !survey_layers(&merger))
        return false;
    if (!merger.loras.count)
        return adapter_refuse(error, "has PEFT's wrappers, but no LoRA in them");
    float *scales = arena_array(&scratch, merger.loras.count, sizeof *scales, error);
    if (!scales || !adapter_find_scales(adapter, &merger.loras, scales, error))
        return false;
    vector_each (tensor, &catalog->tensors)
        (*tensor)->is_own_parameter = (*tensor)->is_restored_on_load = false;
    for (size_t i = 0; i < merger.loras.count; i++)
        if (!fold_layer(&merger, merger.loras.items[i], scales[i]))
            return false;
    vector_each (tensor, &catalog->tensors)
        if (!unwrap(&merger, *tensor))
            return false;
    break_ties(catalog);
    catalog->modules.count = catalog->modules.capacity = 0;
    catalog->has_hub_names = adapter->is_on_base_model;
    return catalog_reindex(catalog, error);
}
