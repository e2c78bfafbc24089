/* Picks from a live model's tensors those that PEFT saves, under the names that it saves them by. */
#include "transform/adapter/adapter.h"

#include "base/text.h"
#include "container/json.h"

#include <string.h>

struct extractor {
    const struct adapter *adapter;
    const char *name;
    const struct catalog *base;
    struct arena *scratch;
    struct error *error;
};

static bool is_saved_bias(const struct extractor *extractor, const struct peft_name *parts)
{
    const char *which = json_text(extractor->adapter->settings, "bias");
    return text_ends_with(parts->leaf, "bias") &&
           (text_equals(which, "all") || (text_ends_with(which, "_only") && parts->role == PEFT_BASE_LAYER));
}

/* PEFT also saves an embedding or a head that has a LoRA, or that was resized. */
static bool is_saved_table(const struct extractor *extractor, const struct tensor *tensor,
                           const struct peft_name *parts)
{
    static const char *const tables[] = { "*embed_tokens.weight", "*lm_head.weight", NULL };
    const char *name =
        text_after(peft_name_target(parts, extractor->scratch, extractor->error), extractor->adapter->prefix);
    if (parts->role == PEFT_BASE_LAYER && text_match_any(name, tables))
        return dtype_is_castable(tensor->values->dtype);
    const struct tensor *source = catalog_find_in_base(extractor->base, name);
    return source && !text_match(name, "*.#.*", NULL) && source->values->dtype != DTYPE_U8 &&
           tensor->values->shape.rank == source->values->shape.rank &&
           !shape_equals(&tensor->values->shape, &source->values->shape);
}

/* Leaves `*saved` NULL for a tensor that PEFT leaves out. */
static bool find_saved_name(const struct extractor *extractor, const struct tensor *tensor,
                            const char **saved)
{
    struct peft_name parts;
    *saved = NULL;
    if (!peft_name_parse(tensor->name, &parts, extractor->scratch, extractor->error))
        return false;
    const char *component = parts.role == PEFT_FOREIGN ? peft_name_find(tensor->name, extractor->name) : NULL;
    if (component)
        return (*saved = arena_format(extractor->scratch, extractor->error, "%.*s%s",
                                      (int)(component - tensor->name), tensor->name,
                                      component + 1 + strlen(extractor->name)));
    if (parts.role <= PEFT_BASE_LAYER && tensor->values &&
        (tensor->group != NO_GROUP || is_saved_bias(extractor, &parts) ||
         is_saved_table(extractor, tensor, &parts)))
        *saved = tensor->name;
    if (!text_equals(parts.adapter, extractor->name))
        return true;
    parts.adapter = NULL;
    parts.leaf = parts.role == PEFT_MAGNITUDES ? "" : parts.leaf;
    *saved = (parts.role == PEFT_TRAINED_COPY ? peft_name_target : peft_name_join)(&parts, extractor->scratch,
                                                                                   extractor->error);
    return *saved != NULL;
}

static bool rename_tensor(const struct extractor *extractor, struct tensor *tensor, struct arena *arena)
{
    const struct adapter *adapter = extractor->adapter;
    const char *saved = tensor->name;
    if (!adapter->lacks_its_name && !find_saved_name(extractor, tensor, &saved))
        return false;
    if (saved && !tensor->values)
        return error_set(extractor->error, ERROR_UNSUPPORTED,
                         "%s was frozen, and the trainer did not save it", tensor->name);
    tensor->tied_to = NULL;
    if (adapter->lacks_its_name && !adapter->wrapper_size)
        return true;
    const char *inner = text_after(saved, adapter->prefix);
    tensor->name = inner ? arena_format(arena, extractor->error, PEFT_PREFIX "%s", inner) : NULL;
    return tensor->name || !inner;
}

bool adapter_extract(const struct adapter *adapter, const char *name, struct catalog *catalog,
                     const struct catalog *base, struct error *error)
{
    /* PEFT does more to the others' tensors than rename them. */
    static const char *const simple_methods[] = { "LORA", "IA3", "LOHA", "LOKR", NULL };
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct extractor extractor = {
        .adapter = adapter, .name = name, .base = base, .scratch = &scratch, .error = error
    };
    const char *method = json_text(adapter->settings, "peft_type");
    if (!adapter_check_scaling(adapter, error))
        return false;
    if (!adapter->lacks_its_name && !text_match_any(method, simple_methods)) {
        error_set(error, ERROR_UNSUPPORTED, "ckptfs does not know how PEFT saves an adapter of type %.100s",
                  method);
        return error_hint(error, "--names trained serves the tensors as the trainer saved them.");
    }
    vector_each (tensor, &catalog->tensors)
        if (!rename_tensor(&extractor, *tensor, catalog->arena))
            return false;
    return catalog_reindex(catalog, error) &&
           (catalog->tensors.count ||
            error_set(error, ERROR_UNSUPPORTED, "holds no tensors of the adapter %s", name));
}
