/* What the names alone say of an adapter. */
#include "transform/adapter/adapter.h"

#include "base/text.h"
#include "container/json.h"

#include <stdio.h>
#include <string.h>

enum { MAX_ADAPTERS = 64 };

static bool add_name(struct adapter *adapter, const char *name, struct arena *arena, struct error *error)
{
    vector_each (known, &adapter->names)
        if (text_equals(*known, name))
            return true;
    if (adapter->names.count == MAX_ADAPTERS)
        return error_set(error, ERROR_UNSUPPORTED, "has more than the limit of %d adapters", MAX_ADAPTERS);
    name = arena_string(arena, name, strlen(name), error);
    return name && vector_push(arena, &adapter->names, name, error);
}

static bool find_prefix(struct adapter *adapter, const char *name, struct arena *arena, struct error *error)
{
    const char *found = strstr(name, PEFT_PREFIX);
    if (!found || *adapter->prefix || (found > name && found[-1] != '.'))
        return true;
    adapter->wrapper_size = (size_t)(found - name);
    return (adapter->prefix = arena_string(arena, name, adapter->wrapper_size + strlen(PEFT_PREFIX), error));
}

bool adapter_recognize(const struct catalog *catalog, struct adapter **adapter, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct adapter found = { .prefix = "" };
    bool has_markers = false, has_default = false;
    vector_each (tensor, &catalog->tensors) {
        const char *name = (*tensor)->name;
        struct peft_name parts;
        if (!peft_name_parse(name, &parts, &scratch, error))
            return false;
        if (parts.role == PEFT_PLAIN)
            continue;
        has_markers = true;
        bool is_default = peft_name_find(name, PEFT_DEFAULT_NAME) != NULL;
        has_default |= is_default;
        if (!find_prefix(&found, name, catalog->arena, error) ||
            ((parts.adapter || is_default) &&
             !add_name(&found, parts.adapter ? parts.adapter : PEFT_DEFAULT_NAME, catalog->arena, error)))
            return false;
    }
    *adapter = NULL;
    /* Some published models have adapters of their own, which their code expects to find. */
    if (!has_markers || (catalog->has_hub_names && !*found.prefix && !has_default))
        return true;
    found.lacks_its_name = !found.names.count;
    return (found.names.count || add_name(&found, PEFT_DEFAULT_NAME, catalog->arena, error)) &&
           (*adapter = arena_copy(catalog->arena, &found, sizeof found, error));
}

static bool assign_factor(struct lora *lora, const struct tensor *tensor, const struct peft_name *parts,
                          struct error *error)
{
    bool is_embedding = parts->role == PEFT_EMBEDDING_DOWN || parts->role == PEFT_EMBEDDING_UP;
    bool is_down = parts->role == PEFT_DOWN || parts->role == PEFT_EMBEDDING_DOWN;
    const struct tensor **slot = parts->role == PEFT_MAGNITUDES ? &lora->magnitudes
                                 : is_down                      ? &lora->down
                                                                : &lora->up;
    if (text_equals(parts->leaf, "bias"))
        return adapter_refuse(error, "%s is a LoRA's own bias (lora_bias), which ckptfs does not fold",
                              tensor->name);
    if (*slot || (parts->role != PEFT_MAGNITUDES && !text_equals(parts->leaf, is_embedding ? "" : "weight")))
        return error_set(error, ERROR_UNSUPPORTED, "%s is not named as PEFT names a LoRA's tensors",
                         tensor->name);
    if (!tensor->values || tensor->values->shape.rank < (slot == &lora->magnitudes ? 1 : 2))
        return error_set(error, ERROR_UNSUPPORTED, "%s was frozen or flattened, and was not saved whole",
                         tensor->name);
    *slot = tensor;
    lora->is_embedding |= is_embedding;
    return true;
}

bool adapter_list_loras(const struct catalog *catalog, lora_list *loras, struct arena *arena,
                        struct error *error)
{
    struct map by_module = { 0 };
    vector_each (tensor, &catalog->tensors) {
        struct peft_name parts;
        if (!peft_name_parse((*tensor)->name, &parts, arena, error))
            return false;
        if (parts.role == PEFT_FOREIGN)
            return adapter_refuse(error,
                                  "%s is not part of a plain PEFT LoRA, which is all that ckptfs folds",
                                  (*tensor)->name);
        if (!peft_role_is_lora(parts.role))
            continue;
        struct lora *lora = map_ensure(&by_module, arena, parts.module, sizeof *lora, error);
        if (!lora || (!lora->module && !vector_push(arena, loras, lora, error)))
            return false;
        lora->module = parts.module;
        if (!assign_factor(lora, *tensor, &parts, error))
            return false;
    }
    vector_each (lora, loras)
        if (!(*lora)->down || !(*lora)->up)
            return error_set(error, ERROR_CORRUPT, "%slora_%s is missing", (*lora)->module,
                             (*lora)->down ? "B" : "A");
    return true;
}

struct tensor *adapter_find_weight(const struct catalog *catalog, const char *module)
{
    /* Before PEFT 0.7, an adapted layer held its weight itself. */
    enum { LONGEST_NAME = 4096 };
    static const char *const leaves[] = { "base_layer.weight", "weight" };
    struct tensor *weight = NULL;
    char name[LONGEST_NAME + 1];
    for (size_t i = 0; !weight && i < COUNT_OF(leaves); i++)
        if (snprintf(name, sizeof name, "%s%s", module, leaves[i]) <= LONGEST_NAME)
            weight = catalog_find(catalog, name);
    return weight;
}

bool adapter_is_in_file_form(const struct adapter *adapter)
{
    return adapter->lacks_its_name && (*adapter->prefix || adapter->origin);
}

/* PEFT copies the outermost module whose path ends with an entry of modules_to_save, and on request the head
 * that is tied to such a module. */
static size_t find_copied_module(const struct adapter *adapter, const char *name)
{
    const char *path = text_after(name, adapter->prefix);
    bool keeps_ties = cJSON_IsTrue(json_get(adapter->settings, "ensure_weight_tying"));
    for (const char *dot = path ? strchr(path, '.') : NULL; dot; dot = strchr(dot + 1, '.')) {
        const cJSON *entry;
        cJSON_ArrayForEach (entry, json_get(adapter->settings, "modules_to_save")) {
            const char *ending = cJSON_GetStringValue(entry);
            size_t size = ending ? strlen(ending) : 0;
            if (size && size <= (size_t)(dot - path) && memcmp(dot - size, ending, size) == 0)
                return (size_t)(dot + 1 - name);
            if (keeps_ties && text_ends_with(ending, "embed_tokens") && text_after(path, "lm_head."))
                return (size_t)(dot + 1 - name);
        }
    }
    return 0;
}

static bool restore_name(const struct adapter *adapter, const struct catalog *catalog, struct tensor *tensor,
                         struct arena *scratch, struct error *error)
{
    struct peft_name parts;
    if (!peft_name_parse(tensor->name, &parts, scratch, error))
        return false;
    size_t module_size = parts.role == PEFT_PLAIN ? find_copied_module(adapter, tensor->name) : 0;
    if (module_size) {
        parts =
            (struct peft_name){ PEFT_TRAINED_COPY, arena_string(scratch, tensor->name, module_size, error),
                                NULL, tensor->name + module_size };
        const char *twin = parts.module ? peft_name_join(&parts, scratch, error) : NULL;
        /* A resized embedding is saved once as the copy and once more as an embedding. */
        if (!twin || catalog_find(catalog, twin)) {
            tensor->name = NULL;
            return twin != NULL;
        }
    }
    if (parts.role < PEFT_TRAINED_COPY || parts.role == PEFT_FOREIGN)
        return true;
    parts.adapter = adapter->names.items[0];
    parts.leaf = parts.role == PEFT_MAGNITUDES ? "weight" : parts.leaf;
    return (tensor->name = peft_name_join(&parts, catalog->arena, error)) != NULL;
}

bool adapter_restore_names(const struct adapter *adapter, struct catalog *catalog, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    catalog->has_hub_names = false;
    if (!adapter_is_in_file_form(adapter))
        return true;
    vector_each (tensor, &catalog->tensors)
        if (!restore_name(adapter, catalog, *tensor, &scratch, error))
            return false;
    return catalog_reindex(catalog, error);
}
