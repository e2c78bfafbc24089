/* A PEFT run mostly saves only what it trained. The rest is the base model's. */
#include "transform/adapter/targets.h"

#include "base/text.h"

struct filler {
    const struct adapter *adapter;
    struct catalog *catalog;
    const struct catalog *base; /* under the live names */
    struct targets targets;
    struct arena *scratch;
    struct error *error;
    const struct tensor *resized; /* a table of the base's that the checkpoint has in another size */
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

static bool is_outgrown(const struct target *target, const struct tensor *source)
{
    return target->saved && !shape_equals(&target->saved->values->shape, &source->values->shape);
}

/* A new head or a resized table is the run's own doing; any other difference shows another model. */
static bool check_target(struct filler *filler, const struct target *target)
{
    const struct tensor *source = catalog_find(filler->base, target->name);
    if (!target->saved || (source && !is_outgrown(target, source)))
        return true;
    if (is_in_a_layer(target->name) && !text_ends_with(target->name, ".inv_freq"))
        return wrong_base(filler, target->name, "is not in the base model, or has another shape there");
    if (source && source->values->shape.rank == 2)
        filler->resized = source;
    return true;
}

static const char *frozen_name(struct filler *filler, const char *name)
{
    const struct target *target = targets_get(&filler->targets, name);
    return target ? peft_name_join(&target->frozen, filler->scratch, filler->error) : NULL;
}

/* The tensor that the live model kept frozen for `name`, if it has values by now. */
static const struct tensor *find_frozen(struct filler *filler, const char *name)
{
    const struct tensor *tensor = name ? catalog_find(filler->catalog, frozen_name(filler, name)) : NULL;
    return tensor && tensor->values ? tensor : NULL;
}

static bool take_from_base(struct filler *filler, const struct tensor *source)
{
    struct catalog *catalog = filler->catalog;
    const struct target *target = targets_get(&filler->targets, source->name);
    /* A tied name follows the live model's tensor, which may have been resized. */
    const struct tensor *original = find_frozen(filler, source->tied_to);
    if (!target || find_frozen(filler, source->name) || is_outgrown(target, original ? original : source) ||
        (!target->has_lora && adapter_replaces_head(filler->adapter) &&
         text_match(source->name, "*lm_head.*", NULL)))
        return target != NULL;
    if (!original && !target->saved && filler->resized && !is_in_a_layer(source->name) &&
        shape_equals(&source->values->shape, &filler->resized->values->shape))
        return adapter_refuse(filler->error,
                              "%s was resized, but %s was not saved, and its new rows are lost",
                              filler->resized->name, source->name);
    /* DeepSpeed cast them with the rest of the model. */
    const struct array *values =
        array_cast(source->values, catalog->frozen_dtype, catalog->arena, filler->error);
    const char *name = frozen_name(filler, source->name);
    struct tensor *tensor = catalog_find(catalog, name);
    if (!values || (!tensor && !(tensor = catalog_add(catalog, name, values, filler->error))))
        return false;
    tensor->values = values;
    tensor->working_dtype = values->dtype;
    tensor->is_from_base = true;
    if (original)
        tensor_tie(tensor, original);
    return true;
}

static bool check_filled(const struct filler *filler)
{
    vector_each (tensor, &filler->catalog->tensors)
        if (!(*tensor)->values)
            return wrong_base(filler, (*tensor)->name, "was not saved, nor does the base model have it");
    vector_each (target, &filler->targets.all)
        if ((*target)->has_lora && !adapter_find_weight(filler->catalog, (*target)->frozen.module))
            return wrong_base(filler, (*target)->name,
                              "has an adapter, but the base model has no such weight");
    return true;
}

static bool fill(struct filler *filler)
{
    vector_each (target, &filler->targets.all)
        if (!check_target(filler, *target))
            return false;
    for (int takes_tied = 0; takes_tied <= 1; takes_tied++)
        vector_each (source, &filler->base->tensors)
            if (((*source)->tied_to != NULL) == takes_tied && !take_from_base(filler, *source))
                return false;
    catalog_refresh_ties(filler->catalog);
    return check_filled(filler);
}

bool adapter_fill(struct adapter *adapter, struct catalog *catalog, const struct base_model *base,
                  array_reader *read, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct filler filler = { .adapter = adapter,
                             .catalog = catalog,
                             .targets = { .prefix = adapter->prefix, .arena = &scratch, .error = error },
                             .scratch = &scratch,
                             .error = error };
    if (!adapter_check_base_unchanged(adapter, error) || !targets_collect(&filler.targets, catalog))
        return false;
    if (!base->catalog) {
        error_set(error, ERROR_UNSUPPORTED,
                  "holds a LoRA adapter, but not the frozen weights that it adapts");
        return error_hint(
            error, "Give --base the model that training started from, with its weights.\n" ADAPTER_VIEW_HINT);
    }
    adapter->is_on_base_model = true;
    return adapter_check_unquantized(base->config, error) &&
           (filler.base = targets_respell_base(&filler.targets, base, read, adapter)) && fill(&filler);
}
