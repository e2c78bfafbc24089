/* A PEFT run mostly saves only what it trained. The rest is the base model's. */
#include "transform/adapter/targets.h"

#include "base/text.h"

#include <string.h>

static const char head_name[] = "lm_head.weight";

struct filler {
    struct adapter *adapter;
    struct catalog *catalog;
    const struct adapter_base *base;
    struct targets targets;
    struct arena *scratch;
    struct error *error;
    const struct target *resized; /* a table that the checkpoint has in another size than the base */
};

bool adapter_needs_base(const struct adapter *adapter, const struct catalog *catalog)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct error ignored;
    bool has_frozen = false, lacks_weight = false, has_other_weights = false;
    vector_each (tensor, &catalog->tensors) {
        struct peft_name parts;
        if (!(*tensor)->values || !peft_name_parse((*tensor)->name, &parts, &scratch, &ignored))
            return true;
        bool has_weight = parts.role != PEFT_PLAIN && adapter_find_weight(catalog, parts.module);
        has_frozen |= has_weight;
        lacks_weight |= peft_role_is_lora(parts.role) && !has_weight;
        /* A quantized layer, or one with experts, may have its weight under another name. */
        has_other_weights |=
            parts.role == PEFT_BASE_LAYER && !has_weight && (*tensor)->values->shape.rank > 1;
    }
    return catalog->omits_frozen || adapter_is_in_file_form(adapter) ||
           (!has_other_weights && (lacks_weight || !has_frozen));
}

static bool is_in_a_layer(const char *name)
{
    return text_match(name, "*.#.*", NULL);
}

static bool wrong_base(const struct filler *filler, const char *name, const char *fault)
{
    error_set(filler->error, ERROR_UNSUPPORTED, "%s %s", name, fault);
    return error_hint(filler->error, "Give --base the model that training started from.\n" ADAPTER_VIEW_HINT);
}

/* A new head or a resized table is the run's own doing; any other difference shows another model. */
static bool check_target(struct filler *filler, const struct target *target)
{
    if (!target->saved)
        return true;
    if (target->source && shape_equals(&target->saved->values->shape, &target->source->values->shape))
        return true;
    if (is_in_a_layer(target->name) && !text_ends_with(target->name, ".inv_freq"))
        return wrong_base(filler, target->name, "is not in the base model, or has another shape there");
    if (target->source && target->source->values->shape.rank == 2)
        filler->resized = target;
    return true;
}

/* Puts `values` where the live model keeps the target frozen, unless the checkpoint has its own. */
static struct tensor *place(struct filler *filler, const struct target *target, const struct array *values)
{
    struct catalog *catalog = filler->catalog;
    const char *name = peft_name_join(&target->frozen, filler->scratch, filler->error);
    struct tensor *tensor = catalog_find(catalog, name);
    if (tensor && tensor->values)
        return tensor;
    /* DeepSpeed cast them with the rest of the model. */
    values = array_cast(values, catalog->frozen_dtype, catalog->arena, filler->error);
    if (!values || (!tensor && !(tensor = catalog_add(catalog, name, values, filler->error))))
        return NULL;
    tensor->values = values;
    tensor->working_dtype = values->dtype;
    tensor->is_from_base = true;
    return tensor;
}

static bool take_from_base(struct filler *filler, const struct tensor *source)
{
    struct targets *targets = &filler->targets;
    const struct target *target = map_get(&targets->by_source, source->name);
    if (!target && adapter_replaces_head(filler->adapter) && text_match(source->name, "*lm_head.*", NULL))
        return true;
    if (!target && !(target = targets_get(targets, arena_format(filler->scratch, filler->error, "%s%s",
                                                                targets->parent, source->name))))
        return false;
    if (target->source && target->source != source)
        return wrong_base(filler, target->name, "stands for two of the base model's tensors");
    if (target->saved && !shape_equals(&target->saved->values->shape, &source->values->shape))
        return true;
    if (!target->saved && filler->resized && !is_in_a_layer(source->name) &&
        shape_equals(&source->values->shape, &filler->resized->source->values->shape))
        return adapter_refuse(filler->error,
                              "%s was resized, but %s was not saved, and its new rows are lost",
                              filler->resized->name, target->name);
    return place(filler, target, source->values) != NULL;
}

/* A base model's files leave out a head that is tied, and the live model had it. */
static bool add_tied_head(struct filler *filler, const struct target *head)
{
    const struct tensor *embedding = adapter_find_embedding(filler->catalog);
    if (head->source || !embedding || adapter_replaces_head(filler->adapter) ||
        !adapter_head_is_tied(filler->base->config, embedding))
        return true;
    struct tensor *tensor = place(filler, head, embedding->values);
    if (tensor && tensor->is_from_base)
        tensor_tie(tensor, embedding);
    return tensor != NULL;
}

/* The merged model takes the base's names, since all of its other tensors have them. */
static bool record_hub_name(struct filler *filler, const struct target *target)
{
    struct arena *arena = filler->catalog->arena;
    const char *name = target->source ? target->source->name : target->hub_name;
    if (!name || text_equals(name, target->name) || *filler->targets.parent)
        return true;
    const char *key = arena_string(arena, target->name, strlen(target->name), filler->error);
    return key && (name = arena_string(arena, name, strlen(name), filler->error)) &&
           map_put(&filler->adapter->hub_names, arena, key, name, filler->error);
}

static bool check_filled(const struct filler *filler)
{
    vector_each (tensor, &filler->catalog->tensors)
        if (!(*tensor)->values)
            return wrong_base(filler, (*tensor)->name, "was not saved, nor does the base model have it");
    vector_each (target, &filler->targets.all)
        if ((*target)->down && !adapter_find_weight(filler->catalog, (*target)->frozen.module))
            return wrong_base(filler, (*target)->name,
                              "has an adapter, but the base model has no such weight");
    return true;
}

static bool fill(struct filler *filler)
{
    struct targets *targets = &filler->targets;
    const struct target *head = NULL;
    if (!targets_collect(targets, filler->catalog) || !(head = targets_get(targets, head_name)) ||
        !targets_match(targets, filler->base))
        return false;
    vector_each (target, &targets->all)
        if (!check_target(filler, *target) || !record_hub_name(filler, *target))
            return false;
    vector_each (source, &filler->base->catalog->tensors)
        if (!take_from_base(filler, *source))
            return false;
    if (!add_tied_head(filler, head))
        return false;
    catalog_refresh_ties(filler->catalog);
    return check_filled(filler);
}

bool adapter_fill(struct adapter *adapter, struct catalog *catalog, const struct adapter_base *base,
                  struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct filler filler = { adapter,  catalog,
                             base,     { .prefix = adapter->prefix, .arena = &scratch, .error = error },
                             &scratch, error,
                             NULL };
    if (!adapter_check_base_unchanged(adapter, error))
        return false;
    if (!base->catalog) {
        error_set(error, ERROR_UNSUPPORTED,
                  "holds a LoRA adapter, but not the frozen weights that it adapts");
        return error_hint(
            error, "Give --base the model that training started from, with its weights.\n" ADAPTER_VIEW_HINT);
    }
    adapter->is_on_base_model = true;
    return adapter_check_unquantized(base->config, error) && fill(&filler);
}
