#include "transform/adapter/targets.h"

#include "base/text.h"
#include "transform/transform.h"

#include <string.h>

struct target *targets_get(struct targets *targets, const char *name)
{
    struct target *target = name ? map_get(&targets->by_name, name) : NULL;
    if (target || !name)
        return target;
    const char *whole = arena_format(targets->arena, targets->error, "%s%s", targets->prefix, name);
    struct target fresh = { .name = name, .frozen = { PEFT_PLAIN, "", NULL, whole } };
    return whole && (target = arena_copy(targets->arena, &fresh, sizeof fresh, targets->error)) &&
                   map_put(&targets->by_name, targets->arena, name, target, targets->error) &&
                   vector_push(targets->arena, &targets->all, target, targets->error)
               ? target
               : NULL;
}

/* A layer's bias is no target of its LoRA, but moves into the wrapper with the weight. */
static bool collect_lora(struct targets *targets, struct target *target, const struct peft_name *parts)
{
    target->has_lora = true;
    target->frozen = (struct peft_name){ PEFT_BASE_LAYER, parts->module, NULL, "weight" };
    int module_size = (int)(strlen(target->name) - strlen("weight"));
    struct target *bias = targets_get(
        targets, arena_format(targets->arena, targets->error, "%.*sbias", module_size, target->name));
    if (bias)
        bias->frozen = (struct peft_name){ PEFT_BASE_LAYER, parts->module, NULL, "bias" };
    return bias != NULL;
}

static bool collect_tensor(struct targets *targets, const struct tensor *tensor)
{
    struct peft_name parts;
    if (!peft_name_parse(tensor->name, &parts, targets->arena, targets->error))
        return false;
    bool is_usual = text_equals(parts.leaf, "weight") || text_equals(parts.leaf, "bias");
    if (parts.role == PEFT_FOREIGN || (parts.role == PEFT_BASE_LAYER && !is_usual))
        return adapter_refuse(targets->error,
                              "%s shows a quantized or unusual layer, which the base model cannot fill",
                              tensor->name);
    if (!text_after(parts.role == PEFT_PLAIN ? tensor->name : parts.module, targets->prefix))
        return true;
    struct target *target = targets_get(
        targets, text_after(peft_name_target(&parts, targets->arena, targets->error), targets->prefix));
    if (!target || peft_role_is_lora(parts.role))
        return target && collect_lora(targets, target, &parts);
    if (tensor->values)
        target->saved = tensor;
    if (parts.role != PEFT_PLAIN)
        target->frozen = (struct peft_name){ parts.role == PEFT_BASE_LAYER ? PEFT_BASE_LAYER : PEFT_ORIGINAL,
                                             parts.module, NULL, parts.leaf };
    return true;
}

bool targets_collect(struct targets *targets, const struct catalog *catalog)
{
    vector_each (tensor, &catalog->tensors)
        if (!collect_tensor(targets, *tensor))
            return false;
    return true;
}

/* One way in which the live model may have named the base's tensors. */
struct spelling {
    bool is_loaded;      /* as transformers 5 renames them; earlier releases kept the files' names */
    const char *added;   /* a base that was published without its head lacks the first part of each name */
    const char *removed; /* and a model that was trained without its head does */
};

struct speller {
    const struct targets *targets;
    const struct catalog *base;
    const struct live_name *live;
};

static const char *spell(const struct speller *speller, const struct spelling *spelling, size_t index,
                         bool keeps_packed)
{
    const struct live_name *live = &speller->live[index];
    const char *name = spelling->is_loaded && !(keeps_packed && live->is_converted)
                           ? live->name
                           : speller->base->tensors.items[index]->name;
    const char *inner = text_after(name, spelling->removed);
    return arena_format(speller->targets->arena, speller->targets->error, "%s%s", spelling->added,
                        inner ? inner : name);
}

static const struct target *find_held(const struct targets *targets, const char *name)
{
    const struct target *target = name ? map_get(&targets->by_name, name) : NULL;
    return target && (target->has_lora || target->saved) ? target : NULL;
}

static const char *first_part(const struct targets *targets)
{
    vector_each (target, &targets->all)
        if ((*target)->has_lora && !text_after((*target)->name, "lm_head."))
            return arena_string(targets->arena, (*target)->name, strcspn((*target)->name, ".") + 1,
                                targets->error);
    return "";
}

/* The one that gives the most targets a tensor. Each target is then checked by itself. */
static bool choose_spelling(const struct speller *speller, struct spelling *best)
{
    const char *parent = first_part(speller->targets);
    const struct spelling spellings[] = { { true, "", "" },       { false, "", "" },
                                          { true, parent, "" },   { false, parent, "" },
                                          { true, "", "model." }, { true, "", "transformer." } };
    size_t most = 0;
    *best = spellings[0];
    for (size_t i = 0; parent && i < COUNT_OF(spellings); i++) {
        struct map found = { 0 };
        for (size_t index = 0; index < speller->base->tensors.count; index++) {
            const struct target *target =
                find_held(speller->targets, spell(speller, &spellings[i], index, false));
            if (target &&
                !map_put(&found, speller->targets->arena, target->name, target, speller->targets->error))
                return false;
        }
        *best = found.count > most ? spellings[i] : *best;
        most = found.count > most ? found.count : most;
    }
    return parent != NULL;
}

static bool add_respelled(const struct speller *speller, const struct spelling *spelling, size_t index,
                          struct catalog *respelled, struct adapter *adapter)
{
    struct error *error = speller->targets->error;
    const struct tensor *source = speller->base->tensors.items[index];
    bool is_converted = spelling->is_loaded && speller->live[index].is_converted;
    const struct target *packed =
        is_converted ? find_held(speller->targets, spell(speller, spelling, index, false)) : NULL;
    if (packed)
        return adapter_refuse(error, "%s is laid out otherwise in the base model's files", packed->name);
    if (is_converted || !text_after(source->name, spelling->removed))
        adapter->unlike_live = source->name;
    struct tensor *tensor =
        catalog_add(respelled, spell(speller, spelling, index, true), source->values, error);
    if (!tensor)
        return false;
    /* save_pretrained does not take an added part away again. */
    const char *hub_name = *spelling->added
                               ? arena_format(respelled->arena, error, "%s%s", spelling->added, source->name)
                               : source->name;
    return hub_name && (text_equals(tensor->name, hub_name) ||
                        map_put(&adapter->hub_names, respelled->arena, tensor->name, hub_name, error));
}

struct catalog *targets_respell_base(const struct targets *targets, const struct base_model *base,
                                     array_reader *read, struct adapter *adapter)
{
    struct speller speller = { targets, base->catalog,
                               base_live_names(base, targets->arena, targets->error) };
    struct catalog *respelled = catalog_new(base->catalog->arena, targets->error);
    struct spelling spelling;
    if (!speller.live || !respelled || !choose_spelling(&speller, &spelling))
        return NULL;
    for (size_t index = 0; index < base->catalog->tensors.count; index++)
        if (!add_respelled(&speller, &spelling, index, respelled, adapter))
            return NULL;
    return transform_find_ties(respelled, base->config, read, targets->error) ? respelled : NULL;
}
