#include "format/megatron/masters.h"

#include "base/text.h"
#include "catalog/sample.h"
#include "format/working_copies.h"

#include <string.h>

/* Enough for every key of a model with stacked layers. */
enum { MOST_COMPARISONS = 24 };

static const char *skip_chain(const char *key)
{
    return text_match(key, "chained_#.*", NULL) ? strchr(key, '.') + 1 : key;
}

bool megatron_is_optimizer_key(const char *key)
{
    return text_after(skip_chain(key), "optimizer.") != NULL;
}

static const char *weight_key_of(const struct dcp_entry *entry)
{
    const char *state = entry->is_tensor ? text_after(skip_chain(entry->key), "optimizer.state.") : NULL;
    return text_after(state, "param.") ? text_after(state, "param.") : text_after(state, "fp32_param.");
}

static bool index_true_shapes(struct masters *masters)
{
    struct dcp *dcp = masters->dcp;
    const struct value *notes = value_get(dcp->metadata, "mcore_data");
    for (size_t i = 0; i < value_pairs(notes); i++) {
        const char *key = value_text(value_key(notes, i));
        const struct value *note = value_item(notes, i);
        const struct value *shape =
            value_pairs(note) == 1 ? value_get(note, "nd_reformulated_orig_global_shape") : NULL;
        if (key && shape && !map_put(&masters->true_shapes, &dcp->scratch, key, shape, dcp->loader->error))
            return false;
    }
    return true;
}

bool masters_index(struct masters *masters, struct dcp *dcp, const struct settings *settings)
{
    struct catalog *catalog = dcp->loader->catalog;
    bool may_be_remainders = settings_is_on(settings, "use_precision_aware_optimizer"), has_state = false;
    /* Quantized parameters are saved as they dequantize, and not as the masters round. */
    bool is_quantized =
        settings_is_on(settings, "fp8_param_gather") || settings_is_on(settings, "fp4_param_gather");
    *masters = (struct masters){ .dcp = dcp, .comparisons_left = is_quantized ? 0 : MOST_COMPARISONS };
    catalog->evidence.has_quantized_copies = is_quantized;
    vector_each (entry, &dcp->entries) {
        const char *weight = weight_key_of(*entry);
        has_state |= (*entry)->is_tensor && megatron_is_optimizer_key((*entry)->key);
        if (weight && !may_be_remainders && text_equals((*entry)->dtype_name, "float32") &&
            !map_put(&masters->by_weight, &dcp->scratch, weight, *entry, dcp->loader->error))
            return false;
    }
    if (has_state && !masters->by_weight.count)
        catalog->masters_lost =
            may_be_remainders
                ? "A precision-aware optimizer may save only the low bits of its masters"
                : "Megatron names its fp32 masters only with --dist-ckpt-optim-fully-reshardable";
    return index_true_shapes(masters);
}

/* Up to Core 0.15, a state is a grid of boxes, each flattened along one more dimension. */
static const struct array *unflatten(const struct array *stored, const struct shape *shape,
                                     struct loader *loader)
{
    struct shape box = *shape;
    bool fits = stored->shape.rank == shape->rank + 1 && 2 * shape->rank <= MAX_DIMENSIONS && stored->count &&
                stored->count == shape_count(shape);
    for (unsigned d = 0; fits && d < shape->rank; d++) {
        fits = shape->dims[d] % stored->shape.dims[d] == 0;
        box.dims[d] /= stored->shape.dims[d];
    }
    if (!fits)
        return error_null(loader->error, ERROR_CORRUPT, "its master's ranges, %s, are no grid over %s",
                          shape_text(&stored->shape).text, shape_text(shape).text);
    struct shape grid_strides = shape_strides(&stored->shape), box_strides = shape_strides(&box);
    struct shape sizes = { 0 }, strides = { 0 };
    for (unsigned d = 0; d < shape->rank; d++) {
        sizes.dims[sizes.rank++] = stored->shape.dims[d];
        strides.dims[strides.rank++] = grid_strides.dims[d];
        sizes.dims[sizes.rank++] = box.dims[d];
        strides.dims[strides.rank++] = box_strides.dims[d];
    }
    return array_range(array_view(stored, &sizes, &strides, 0, loader->arena, loader->error), 0, shape,
                       loader->arena, loader->error);
}

static bool check_rounds_to(struct masters *masters, const char *key, const struct array *master,
                            const struct array *weight)
{
    struct loader *loader = masters->dcp->loader;
    bool is_match;
    if (!masters->comparisons_left)
        return true;
    masters->comparisons_left--;
    if (!array_starts_match(master, weight, loader->read, &is_match, loader->error))
        return false;
    return is_match || working_copies_disagree(key, master, weight, 0, loader->error);
}

bool masters_find(struct masters *masters, const char *key, const struct array *weight,
                  const struct array **master)
{
    struct loader *loader = masters->dcp->loader;
    struct dcp_entry *entry = map_get(&masters->by_weight, key);
    *master = NULL;
    if (!entry || (weight->dtype != DTYPE_BF16 && weight->dtype != DTYPE_F16))
        return true;
    const struct value *true_shape = map_get(&masters->true_shapes, entry->key);
    struct shape shape = entry->shape;
    if (true_shape && !value_shape(true_shape, &shape, loader->error))
        return false;
    if (!shape_equals(&shape, &weight->shape)) {
        loader->catalog->masters_lost = "The optimizer's masters do not have the shapes of the weights";
        return true;
    }
    *master = dcp_array(masters->dcp, entry);
    if (*master && true_shape)
        *master = unflatten(*master, &shape, loader);
    return *master && check_rounds_to(masters, key, *master, weight);
}
