#include "format/megatron/unstack.h"

#include "base/text.h"

#include <ctype.h>
#include <string.h>

static const char layers_mark[] = ".layers.", experts_mark[] = ".experts.experts.";

/* Local layers save their norms under Transformer Engine's names. */
static const char *const local_norms[][2] = {
    { "self_attention.linear_qkv.layer_norm_", "input_layernorm." },
    { "mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm." },
};

struct stack {
    const char *key; /* NULL after a failed allocation */
    const struct array *weight, *master;
};

struct unstacker unstacker_new(struct loader *loader, const struct settings *settings)
{
    bool is_local = text_equals(settings_text(settings, "transformer_impl"), "local");
    return (struct unstacker){
        .loader = loader,
        .has_local_norms = is_local,
        .has_grouped_experts = !is_local && settings_is_on(settings, "moe_grouped_gemm") &&
                               !settings_is_on(settings, "moe_use_legacy_grouped_gemm"),
    };
}

/* Where the number is missing from a key that stands for all layers or all experts, or NULL. */
static const char *find_missing_number(const char *key, const char *mark)
{
    const char *rest = text_after(strstr(key, mark), mark);
    return rest && !isdigit((unsigned char)*rest) ? rest : NULL;
}

static const char *live_name(const struct unstacker *unstacker, const char *key, struct arena *scratch)
{
    struct error *error = unstacker->loader->error;
    for (size_t i = 0; unstacker->has_local_norms && i < COUNT_OF(local_norms); i++) {
        const char *norm = strstr(key, local_norms[i][0]);
        if (norm)
            return arena_format(scratch, error, "%.*s%s%s", (int)(norm - key), key, local_norms[i][1],
                                text_after(norm, local_norms[i][0]));
    }
    const char *experts = strstr(key, experts_mark), *number = text_after(experts, experts_mark);
    const char *dot = number ? strchr(number, '.') : NULL;
    if (!dot)
        return key;
    int start_size = (int)(experts - key);
    if (unstacker->has_grouped_experts)
        return arena_format(scratch, error, "%.*s.experts%s%.*s", start_size, key, dot, (int)(dot - number),
                            number);
    return arena_format(scratch, error, "%.*s.experts.local_experts.%s", start_size, key, number);
}

static bool add_tensor(const struct unstacker *unstacker, struct stack stack)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct loader *loader = unstacker->loader;
    struct tensor *tensor =
        catalog_add(loader->catalog, live_name(unstacker, stack.key, &scratch), stack.weight, loader->error);
    if (tensor && stack.master) {
        tensor->working_copy = stack.weight;
        tensor->values = stack.master;
    }
    return tensor != NULL;
}

/* `marks` ends with NULL, and is in the order of the stacked dimensions. */
static bool add_stack(const struct unstacker *unstacker, struct stack stack, const char *const *marks)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct loader *loader = unstacker->loader;
    if (!*marks)
        return add_tensor(unstacker, stack);
    const char *rest = find_missing_number(stack.key, *marks);
    if (!rest)
        return add_stack(unstacker, stack, marks + 1);
    if (!stack.weight->shape.rank || !stack.weight->count)
        return error_set(loader->error, ERROR_CORRUPT, "has the shape %s, which is no stack",
                         shape_text(&stack.weight->shape).text);
    for (uint64_t index = 0; index < stack.weight->shape.dims[0]; index++) {
        struct stack entry = {
            arena_format(&scratch, loader->error, "%.*s%" PRIu64 ".%s", (int)(rest - stack.key), stack.key,
                         index, rest),
            array_entry(stack.weight, index, loader->arena, loader->error),
            stack.master ? array_entry(stack.master, index, loader->arena, loader->error) : NULL,
        };
        if (!entry.key || !entry.weight || (stack.master && !entry.master) ||
            !add_stack(unstacker, entry, marks + 1))
            return false;
    }
    return true;
}

bool unstack(const struct unstacker *unstacker, const char *key, const struct array *weight,
             const struct array *master)
{
    static const char *const marks[] = { layers_mark, experts_mark, NULL };
    uint64_t count = 1;
    for (unsigned i = 0, d = 0; key && marks[i]; i++)
        if (find_missing_number(key, marks[i]) && d < weight->shape.rank)
            count *= min_u64(weight->shape.dims[d++], MAX_TENSORS + 1);
    return key &&
           format_check_tensors(unstacker->loader->catalog->tensors.count + count,
                                unstacker->loader->error) &&
           add_stack(unstacker, (struct stack){ key, weight, master }, marks);
}
