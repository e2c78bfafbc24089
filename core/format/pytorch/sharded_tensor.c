#include "format/pytorch/sharded_tensor.h"

#include "base/text.h"
#include "container/torch_tensor.h"

static bool add_shard(struct sharded_tensor *tensor, const struct value *local, const struct shape *corner,
                      const struct shape *sizes, struct arena *arena, struct error *error)
{
    struct local_shard shard = { .corner = *corner };
    if (!torch_tensor_parse(local, &shard.stored, error))
        return false;
    if (!shape_count(sizes) && !shape_count(&shard.stored.shape))
        return true;
    if (!shape_equals(&shard.stored.shape, sizes))
        return error_set(error, ERROR_CORRUPT, "its local piece is %s, but its placement gives %s",
                         shape_text(&shard.stored.shape).text, shape_text(sizes).text);
    return vector_push(arena, &tensor->shards, shard, error);
}

static bool parse_sharded(const struct value *state, struct sharded_tensor *tensor, struct arena *arena,
                          struct error *error)
{
    const struct value *shards = value_at(state, 0), *group = value_at(state, 2);
    tensor->rank = value_integer(value_get(group, "global_rank"), -1);
    tensor->world_size = value_integer(value_get(group, "global_world_size"), 0);
    tensor->group_rank = value_integer(value_get(group, "local_rank"), -1);
    tensor->group_size = value_integer(value_get(group, "local_world_size"), 0);
    for (size_t i = 0; i < value_length(shards); i++) {
        const struct value *shard = value_at(shards, i), *place = value_get(shard, "metadata");
        struct shape corner, sizes;
        if (!value_shape(value_get(place, "shard_offsets"), &corner, error) ||
            !value_shape(value_get(place, "shard_sizes"), &sizes, error) ||
            !add_shard(tensor, value_get(shard, "tensor"), &corner, &sizes, arena, error))
            return false;
    }
    return true;
}

/* A number, or a nest of tuples of numbers. */
static int64_t product(const struct value *sizes, unsigned levels)
{
    if (!value_is_list(sizes) || !levels || value_length(sizes) > MAX_DIMENSIONS)
        return value_integer(sizes, 0);
    uint64_t total = 1;
    for (size_t i = 0; i < value_length(sizes); i++)
        total = min_u64(total * min_u64((uint64_t)product(value_at(sizes, i), levels - 1), MAX_RANKS + 1),
                        MAX_RANKS + 1);
    return (int64_t)total;
}

static bool parse_mesh_shape(const struct value *mesh, struct shape *shape, struct error *error)
{
    const struct value *layout = value_get(mesh, "_layout"), *axes = value_get(layout, "axes"),
                       *sizes = value_get(layout, "shape");
    struct stored_tensor ranks;
    *shape = (struct shape){ 0 };
    if (!layout) {
        if (!torch_tensor_parse(value_get(mesh, "mesh"), &ranks, error))
            return error_prefix(error, "its mesh");
        *shape = ranks.shape;
        return true;
    }
    if (!axes && !value_is_list(sizes))
        return shape_append(shape, product(sizes, 0), error);
    for (size_t d = 0; d < value_length(axes ? axes : sizes); d++)
        if (!shape_append(
                shape, product(axes ? value_get(value_at(axes, d), "shape") : value_at(sizes, d), 3), error))
            return false;
    return true;
}

static int64_t count_world(const struct value *mesh, const struct shape *shape)
{
    struct stored_tensor ranks;
    struct error ignored;
    return (int64_t)shape_count(
        torch_tensor_parse(value_get(mesh, "_rank_map"), &ranks, &ignored) ? &ranks.shape : shape);
}

static bool check_shard_order(const struct value *order, struct error *error)
{
    for (size_t i = 0; i < value_length(order); i++) {
        const struct value *mesh_dimensions = value_argument(value_at(order, i), 1);
        for (size_t d = 1; d < value_length(mesh_dimensions); d++)
            if (value_integer(value_at(mesh_dimensions, d), 0) <=
                value_integer(value_at(mesh_dimensions, d - 1), 0))
                return error_set(error, ERROR_UNSUPPORTED, "is sharded over its mesh in a custom order");
    }
    return true;
}

struct placer {
    const struct value *placements;
    unsigned dimensions;
    struct mesh_cut *cut;
};

static uint64_t split_dimension(const struct placer *placer, unsigned axis)
{
    int64_t dimension = value_integer(value_get(value_at(placer->placements, axis), "dim"), INT32_MAX);
    return (uint64_t)(dimension < 0 ? dimension + placer->dimensions : dimension);
}

static bool misfit(struct error *error)
{
    return error_set(error, ERROR_CORRUPT, "its placement does not fit its shape or its mesh");
}

static bool narrow(struct placer *placer, unsigned axis, struct error *error)
{
    struct mesh_cut *cut = placer->cut;
    if (split_dimension(placer, axis) >= placer->dimensions)
        return misfit(error);
    cut->steps[cut->count].axis = axis;
    cut->steps[cut->count++].dimension = (unsigned)split_dimension(placer, axis);
    return true;
}

/* torch.chunk: late pieces are short or empty. */
bool mesh_cut_apply(const struct mesh_cut *cut, const struct shape *coordinates, struct shape *corner,
                    struct shape *sizes, struct error *error)
{
    *corner = (struct shape){ .rank = sizes->rank };
    for (unsigned i = 0; i < cut->count; i++) {
        unsigned axis = cut->steps[i].axis, d = cut->steps[i].dimension;
        if (axis >= coordinates->rank || coordinates->dims[axis] >= cut->mesh.dims[axis])
            return misfit(error);
        uint64_t size = sizes->dims[d], step = divide_up(size, cut->mesh.dims[axis]),
                 start = min_u64(size, coordinates->dims[axis] * step);
        corner->dims[d] += start;
        sizes->dims[d] = min_u64(size - start, step);
    }
    return true;
}

/* FSDP2 cuts what tensor parallelism has cut, and so comes after the later placements on its dimension. */
static bool narrow_strided(struct placer *placer, unsigned axis, struct error *error)
{
    const struct value *placement = value_at(placer->placements, axis),
                       *factor = value_get(placement, "split_factor");
    uint64_t later = 1;
    for (unsigned other = axis + 1; other < placer->cut->mesh.rank; other++)
        later *= split_dimension(placer, other) == split_dimension(placer, axis)
                     ? placer->cut->mesh.dims[other]
                     : 1;
    if ((uint64_t)value_integer(factor ? factor : value_get(placement, "_split_factor"), -1) != later)
        return error_set(error, ERROR_UNSUPPORTED,
                         "is strided in a way that FSDP2 over tensor parallelism does not explain");
    return narrow(placer, axis, error);
}

static bool place(struct placer *placer, struct error *error)
{
    if (value_length(placer->placements) != placer->cut->mesh.rank)
        return error_set(error, ERROR_CORRUPT, "its placements do not fit its mesh");
    for (unsigned axis = 0; axis < placer->cut->mesh.rank; axis++) {
        const char *kind = value_class(value_at(placer->placements, axis));
        if (text_equals(kind, "Shard") && !narrow(placer, axis, error))
            return false;
        if (text_ends_with(kind, "Partial"))
            return error_set(error, ERROR_UNSUPPORTED,
                             "is a Partial sum over ranks, whose value no file holds");
        if (!text_equals(kind, "Shard") && !text_equals(kind, "Replicate") &&
            !text_equals(kind, "_StridedShard"))
            return error_set(error, ERROR_UNSUPPORTED, "has the placement %s, which ckptfs does not know",
                             kind ? kind : "None");
    }
    for (unsigned axis = placer->cut->mesh.rank; axis-- > 0;)
        if (value_is_a(value_at(placer->placements, axis), "_StridedShard") &&
            !narrow_strided(placer, axis, error))
            return false;
    return true;
}

static bool parse_dtensor(const struct value *state, struct sharded_tensor *tensor, struct arena *arena,
                          struct error *error)
{
    const struct value *slots = value_is_list(state) ? value_at(state, 1) : state;
    const struct value *spec = value_get(slots, "_spec"), *mesh = value_get(spec, "mesh");
    const struct value *coordinates = value_get(mesh, "_coordinate_on_dim");
    struct mesh_cut *cut = &tensor->cut;
    struct placer placer = { value_get(spec, "placements"), tensor->shape.rank, cut };
    struct shape corner, sizes = tensor->shape;
    if (!parse_mesh_shape(mesh, &cut->mesh, error) ||
        !check_shard_order(value_get(spec, "shard_order"), error))
        return false;
    tensor->rank = value_integer(value_get(mesh, "_rank"), -1);
    tensor->world_size = count_world(mesh, &cut->mesh);
    tensor->group_size = (int64_t)shape_count(&cut->mesh);
    if (coordinates && value_is_none(coordinates))
        return true; /* this rank is outside the mesh */
    return place(&placer, error) && (!coordinates || value_shape(coordinates, &cut->coordinates, error)) &&
           mesh_cut_apply(cut, &cut->coordinates, &corner, &sizes, error) &&
           add_shard(tensor, value_get(slots, "_local_tensor"), &corner, &sizes, arena, error);
}

bool sharded_tensor_parse(const struct value *value, struct sharded_tensor *tensor, struct arena *arena,
                          struct error *error)
{
    struct torch_wrapper wrapper;
    if (!torch_wrapper_parse(value, &wrapper, error))
        return false;
    *tensor = (struct sharded_tensor){
        .dtype = wrapper.dtype, .shape = wrapper.shape, .rank = -1, .group_rank = -1
    };
    if (text_equals(wrapper.class_name, "ShardedTensor"))
        return parse_sharded(wrapper.state, tensor, arena, error);
    if (text_equals(wrapper.class_name, "DTensor"))
        return parse_dtensor(wrapper.state, tensor, arena, error);
    return error_set(error, ERROR_UNSUPPORTED, "is a %s, a kind of tensor that ckptfs does not know",
                     wrapper.class_name);
}
