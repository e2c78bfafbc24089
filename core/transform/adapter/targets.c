#include "transform/adapter/targets.h"

#include "base/text.h"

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
static bool collect_lora(struct targets *targets, struct target *target, const struct tensor *tensor,
                         const struct peft_name *parts)
{
    if (!tensor->values)
        return error_set(targets->error, ERROR_UNSUPPORTED, "%s was frozen, and the trainer did not save it",
                         tensor->name);
    if (parts->role == PEFT_DOWN || parts->role == PEFT_EMBEDDING_DOWN)
        target->down = tensor;
    if (parts->role == PEFT_UP || parts->role == PEFT_EMBEDDING_UP)
        target->up = tensor;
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
        return target && collect_lora(targets, target, tensor, &parts);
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

static const struct array *have_no_values(const struct array *deferred, struct error *error)
{
    (void)deferred;
    return error_null(error, ERROR_UNSUPPORTED, "is only a name");
}

static const struct array *stand_in_for(const struct targets *targets, const struct target *target)
{
    if (target->saved)
        return target->saved->values;
    uint64_t outputs = target->up ? target->up->values->shape.dims[0] : 1;
    const struct shape *shape = target->down ? SHAPE(outputs, target->down->values->shape.dims[1]) : SHAPE(1);
    return array_deferred(DTYPE_F32, shape, have_no_values, NULL, targets->arena, targets->error);
}

/* Sends stand-ins for the targets through the renaming. Each keeps its index where its group would be. */
static bool find_hub_names(struct targets *targets, const struct adapter_base *base)
{
    struct catalog *probe = catalog_new(targets->arena, targets->error);
    const struct array **sent = arena_array(targets->arena, targets->all.count, sizeof *sent, targets->error);
    if (!probe || !sent)
        return false;
    for (size_t i = 0; i < targets->all.count; i++) {
        const struct target *target = targets->all.items[i];
        struct tensor *tensor =
            catalog_add(probe, target->name, sent[i] = stand_in_for(targets, target), targets->error);
        if (!tensor)
            return false;
        tensor->group = (int)i;
    }
    struct error ignored; /* the names may be the Hub's already, and matching will tell */
    if (!base->give_hub_names(base->context, probe, &ignored))
        return true;
    vector_each (tensor, &probe->tensors) {
        size_t index = (size_t)(*tensor)->group;
        if (index >= targets->all.count)
            continue;
        struct target *target = targets->all.items[index];
        if ((*tensor)->values == sent[index])
            target->hub_name = (*tensor)->name;
        else if (target->saved || target->down)
            return adapter_refuse(targets->error, "%s is laid out otherwise in the base model's files",
                                  target->name);
    }
    return true;
}

/* The first part of the names, where the base model has them without it, or has one more. */
static const struct tensor *find_at_other_level(struct targets *targets, const struct target *target,
                                                const struct catalog *base)
{
    static const char *const bodies[] = { "model.", "transformer." };
    const struct tensor *source = catalog_find_in_base(base, target->name);
    if (source) {
        targets->parent =
            arena_string(targets->arena, target->name, strcspn(target->name, ".") + 1, targets->error);
        return source;
    }
    for (size_t i = 0; !source && i < COUNT_OF(bodies); i++)
        source =
            catalog_find(base, arena_format(targets->arena, targets->error, "%s%s", bodies[i], target->name));
    return source;
}

static bool match_target(struct targets *targets, struct target *target, const struct catalog *base)
{
    const struct tensor *source = catalog_find(base, target->hub_name);
    source = source ? source : catalog_find(base, target->name);
    source = source ? source : find_at_other_level(targets, target, base);
    if (!source || !targets->parent)
        return targets->parent != NULL;
    if (map_get(&targets->by_source, source->name))
        return adapter_refuse(targets->error, "two of its tensors stand for the base model's %s",
                              source->name);
    target->source = source;
    return map_put(&targets->by_source, targets->arena, source->name, target, targets->error);
}

bool targets_match(struct targets *targets, const struct adapter_base *base)
{
    targets->parent = "";
    if (!find_hub_names(targets, base))
        return false;
    vector_each (target, &targets->all)
        if (!match_target(targets, *target, base->catalog))
            return false;
    return true;
}
