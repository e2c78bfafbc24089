/* DeepSpeed's AutoEP puts a mixture-of-experts layer of its own in place of transformers'. */
#include "transform/transform.h"

#include "base/text.h"

#include <string.h>

struct layer {
    struct catalog *catalog;
    const char *path; /* ending in a dot */
    struct error *error;
};

static const char *full_name(const struct layer *layer, const char *name)
{
    return arena_format(layer->catalog->arena, layer->error, "%s%s", layer->path, name);
}

static struct tensor *find(const struct layer *layer, const char *name)
{
    return catalog_find(layer->catalog, full_name(layer, name));
}

static const struct array *join_rows(const struct layer *layer, const struct array *gate,
                                     const struct array *up)
{
    return array_concat((const struct array *[]){ gate, up }, 2, 1, layer->catalog->arena, layer->error);
}

static bool repack_experts(const struct layer *layer, struct tensor *gate, struct tensor *down,
                           struct tensor *up)
{
    if (!up->working_copy)
        gate->working_copy = NULL;
    up->name = NULL;
    return (gate->values = join_rows(layer, gate->values, up->values)) &&
           (!gate->working_copy ||
            (gate->working_copy = join_rows(layer, gate->working_copy, up->working_copy))) &&
           (gate->name = full_name(layer, "experts.gate_up_proj")) &&
           (down->name = full_name(layer, "experts.down_proj"));
}

/* A tensor that the layer lacks is passed over. */
static bool move(const struct layer *layer, const char *name, const char *live_name)
{
    struct tensor *tensor = find(layer, name);
    return !tensor || (tensor->name = full_name(layer, live_name));
}

/* The router is registered twice, under `router` and under the name that it had. */
static bool restore_router(const struct layer *layer)
{
    static const struct {
        const char *name, *alias, *live_name;
    } names[] = {
        { "router.gate.weight", "gate.gate.weight", "gate.weight" },
        { "router.gate.bias", "gate.gate.bias", "gate.bias" },
        { "router.e_score_correction_bias", "gate.e_score_correction_bias", "gate.e_score_correction_bias" },
    };
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        struct tensor *router = find(layer, names[i].name), *alias = find(layer, names[i].alias);
        if (router)
            router->tied_to = NULL;
        if (router && alias)
            alias->name = NULL;
        if (!move(layer, names[i].name, names[i].live_name))
            return false;
    }
    return true;
}

/* Qwen's, the only ones with a gate, are singular. */
static bool restore_shared_expert(const struct layer *layer)
{
    return !find(layer, "shared_experts_gate.weight") ||
           (move(layer, "shared_experts_gate.weight", "shared_expert_gate.weight") &&
            move(layer, "shared_experts.gate_proj.weight", "shared_expert.gate_proj.weight") &&
            move(layer, "shared_experts.up_proj.weight", "shared_expert.up_proj.weight") &&
            move(layer, "shared_experts.down_proj.weight", "shared_expert.down_proj.weight"));
}

static bool restore_layer(const struct layer *layer, struct tensor *gate)
{
    struct tensor *down = find(layer, "experts.w2"), *up = find(layer, "experts.w3");
    if (!down || !up || !find(layer, "router.gate.weight") || gate->values->shape.rank != 3)
        return true;
    if (find(layer, "expert_bias")) {
        error_set(layer->error, ERROR_UNSUPPORTED,
                  "is routed with AutoEP's expert_bias, which transformers lacks");
        return error_hint(layer->error, "--names trained serves the tensors as they are.");
    }
    return repack_experts(layer, gate, down, up) && restore_router(layer) && restore_shared_expert(layer);
}

bool transform_undo_auto_ep(struct catalog *catalog, struct error *error)
{
    static const char mark[] = "experts.w1";
    vector_each (tensor, &catalog->tensors) {
        const char *name = (*tensor)->name;
        if (!text_ends_with(name, mark))
            continue;
        struct layer layer = { catalog,
                               arena_string(catalog->arena, name, strlen(name) - strlen(mark), error),
                               error };
        if (!layer.path || !restore_layer(&layer, *tensor))
            return error_prefix(error, "%s", name);
    }
    return catalog_reindex(catalog, error);
}
