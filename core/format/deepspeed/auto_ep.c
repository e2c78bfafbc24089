/* AutoEP trains a layer's experts stacked, as PREFIX.w1, w2 and w3, but saves each alone, as PREFIX.w1.N.
 * They are placed one by one, like any experts, and stacked last. */
#include "format/deepspeed/zero.h"

#include "base/text.h"

static const struct value *layers_of(const struct slice *slice)
{
    return value_get(slice->model.root, "ds_autoep_layers");
}

bool zero_is_auto_ep(const struct slice *slice)
{
    return value_length(layers_of(slice)) > 0;
}

static bool is_in_order(const struct value *placement)
{
    const struct value *ranks = value_get(placement, "ranks");
    int64_t next = 0;
    for (size_t rank = 0; rank < value_length(ranks); rank++) {
        const struct value *experts = value_get(value_at(ranks, rank), "experts");
        if (value_integer(value_get(value_at(ranks, rank), "rank"), -1) != (int64_t)rank ||
            value_length(experts) != value_length(value_get(value_at(ranks, 0), "experts")))
            return false;
        for (size_t i = 0; i < value_length(experts); i++)
            if (value_integer(value_at(experts, i), -1) != next++)
                return false;
    }
    return true;
}

bool zero_check_auto_ep(const struct slice *slice)
{
    bool is_plain = value_integer(value_get(slice->model.root, "mp_world_size"), 1) == 1;
    for (size_t i = 0; i < value_length(layers_of(slice)); i++)
        is_plain &= is_in_order(value_get(value_at(layers_of(slice), i), "expert_placement"));
    return is_plain || !zero_is_auto_ep(slice) ||
           error_set(slice->loader->error, ERROR_UNSUPPORTED,
                     "%s: AutoEP with tensor parallelism or a custom placement of experts is not supported",
                     slice->folder->path);
}

bool zero_unstack_slot(struct slice *slice, const struct slot *stacked, uint64_t expert_rank,
                       slot_list *slots)
{
    struct error *error = slice->loader->error;
    if (stacked->shape.rank != 3 || !shape_count(&stacked->shape) || stacked->shape.dims[0] > MAX_RANKS)
        return error_set(error, ERROR_CORRUPT, "%s: %s is in a group of experts, but is no stack of them",
                         slice->model.file->path, stacked->name);
    const uint64_t *dims = stacked->shape.dims;
    for (uint64_t i = 0; i < dims[0]; i++) {
        struct slot slot = { arena_format(slice->scratch, error, "%s.%" PRIu64, stacked->name,
                                          expert_rank * dims[0] + i),
                             *SHAPE(dims[1], dims[2]), stacked->start + i * dims[1] * dims[2] };
        if (!slot.name || !vector_push(slice->scratch, slots, slot, error))
            return false;
    }
    return true;
}

static bool push_layer(struct slice *slice, array_list *layers, const struct array *matrix)
{
    struct loader *loader = slice->loader;
    const struct array *layer = array_range(matrix, 0, SHAPE(1, matrix->shape.dims[0], matrix->shape.dims[1]),
                                            loader->arena, loader->error);
    return layer && vector_push(slice->scratch, layers, layer, loader->error);
}

static bool stack(struct slice *slice, const char *name, int64_t experts)
{
    struct loader *loader = slice->loader;
    struct catalog *catalog = slice->state->catalog;
    struct tensor *whole = catalog_find(catalog, name), like = { 0 };
    array_list masters = { 0 }, copies = { 0 };
    for (int64_t i = 0; i < experts; i++) {
        struct tensor *expert =
            catalog_find(catalog, arena_format(slice->scratch, loader->error, "%s.%" PRId64, name, i));
        if (!expert || !expert->values || expert->values->shape.rank != 2)
            return (whole && i == 0) ||
                   error_set(loader->error, ERROR_UNSUPPORTED, "%s: expert %" PRId64 " of %s is not saved",
                             slice->folder->path, i, name);
        if (!push_layer(slice, &masters, expert->values) ||
            (expert->working_copy && !push_layer(slice, &copies, expert->working_copy)))
            return false;
        like = *expert;
        expert->name = NULL;
    }
    if (whole)
        return true; /* with one expert rank, the master is the whole stack */
    like.values = array_concat(masters.items, masters.count, 0, loader->arena, loader->error);
    like.working_copy = like.values && copies.count == masters.count
                            ? array_concat(copies.items, copies.count, 0, loader->arena, loader->error)
                            : NULL;
    return like.values && catalog_add_like(catalog, name, &like, loader->error);
}

/* The router is also reachable under the name of the gate that it replaced, and no file says so. */
static bool tie_gate(struct slice *slice, const char *path)
{
    struct catalog *catalog = slice->state->catalog;
    const char *gate = arena_format(slice->scratch, slice->loader->error, "%s.gate.", path);
    vector_each (tensor, &catalog->tensors) {
        const char *rest = gate ? text_after((*tensor)->name, gate) : NULL;
        const struct tensor *router =
            rest ? catalog_find(catalog, arena_format(slice->scratch, slice->loader->error, "%s.router.%s",
                                                      path, rest))
                 : NULL;
        if (router && (*tensor)->group == NO_GROUP)
            tensor_tie(*tensor, router);
    }
    return gate != NULL;
}

bool zero_stack_experts(struct slice *slice)
{
    struct error *error = slice->loader->error;
    for (size_t i = 0; i < value_length(layers_of(slice)); i++) {
        const struct value *layer = value_at(layers_of(slice), i);
        const char *prefix =
            name_unwrap(value_text(value_get(layer, "expert_key_prefix")), slice->scratch, error);
        const char *path = name_unwrap(value_text(value_get(layer, "module_path")), slice->scratch, error);
        if (!prefix || !path || !tie_gate(slice, path))
            return error_prefix(error, "%s: ds_autoep_layers", slice->model.file->path);
        for (int matrix = 1; matrix <= 3; matrix++) {
            const char *name = arena_format(slice->scratch, error, "%s.w%d", prefix, matrix);
            if (!name || !stack(slice, name, value_integer(value_get(layer, "num_experts"), 0)))
                return false;
        }
    }
    return !zero_is_auto_ep(slice) || catalog_reindex(slice->state->catalog, error);
}
