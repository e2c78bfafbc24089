/* FSDP1's LOCAL_STATE_DICT. Each wrapped unit saves its parameters as one vector, and no shapes. Names and
 * shapes are taken from the files themselves, then the optimizer's, then the base model, and each unit's
 * layout must account for its vector's length. */
#include "format/pytorch/rank_files.h"

#include "base/text.h"
#include "format/groups.h"
#include "format/optimizer_state.h"
#include "format/pytorch/dcp.h"
#include "format/state_dict.h"

#include <string.h>

/* With use_orig_params, each parameter starts at a multiple of 16 bytes of the compute dtype, which is not
 * recorded. So each alignment of 1, 2, 4 and 8 elements is tried. */
enum { ALIGNMENTS = 4 };

struct member {
    const char *name;
    const struct shape *shape;
};

typedef VECTOR(struct member) member_list;

struct unit {
    struct tensor *flat;
    member_list by_optimizer, by_base;
    const char *base_obstacle;
    bool has_named_parts;
    uint64_t named_ends[ALIGNMENTS];
};

struct expander {
    struct loader *loader;
    struct arena *scratch;
    const struct map *plain;
    VECTOR(struct unit *) units;
    struct map units_by_prefix, shapes; /* the last from the optimizer's state */
};

static bool find_units(struct expander *expander)
{
    struct error *error = expander->loader->error;
    vector_each (each, &expander->loader->catalog->tensors) {
        const char *name = (*each)->name;
        if (!text_ends_with(name, "_flat_param"))
            continue;
        struct unit *unit =
            arena_copy(expander->scratch, &(struct unit){ .flat = *each }, sizeof *unit, error);
        const char *prefix =
            arena_string(expander->scratch, name, strlen(name) - strlen("_flat_param"), error);
        if (!unit || !prefix || !vector_push(expander->scratch, &expander->units, unit, error) ||
            !map_put(&expander->units_by_prefix, expander->scratch, prefix, unit, error))
            return false;
    }
    return true;
}

/* The unit with the longest prefix, or NULL. */
static struct unit *unit_of(const struct expander *expander, const char *name)
{
    for (size_t size = strlen(name);; size--) {
        struct unit *unit =
            !size || name[size - 1] == '.' ? map_get_prefix(&expander->units_by_prefix, name, size) : NULL;
        if (unit || !size)
            return unit;
    }
}

static bool read_optimizer(struct expander *expander, const struct value *optimizer)
{
    static const char *const full_sized[] = { "exp_avg", "momentum_buffer", "square_avg", "sum" };
    struct error *error = expander->loader->error;
    const struct value *states = value_get(optimizer, "state");
    for (size_t i = 0; i < value_pairs(states); i++) {
        const char *name = name_unwrap(value_text(value_key(states, i)), expander->scratch, error);
        for (size_t k = 0; k < COUNT_OF(full_sized); k++) {
            const struct value *state = value_get(value_item(states, i), full_sized[k]);
            if (!name || (state && state->kind == VALUE_STAND_IN &&
                          !map_put(&expander->shapes, expander->scratch, name,
                                   &((struct dcp_entry *)state->external)->shape, error)))
                return false;
        }
    }
    for (size_t group = 0; group < groups_count(optimizer); group++) {
        const struct value *names = value_get(groups_at(optimizer, group), "params");
        for (size_t i = 0; value_text(value_at(names, i)); i++) {
            struct member member = { .name = name_unwrap(value_text(value_at(names, i)), expander->scratch,
                                                         error) };
            if (!member.name)
                return false;
            struct unit *unit = unit_of(expander, member.name);
            member.shape = map_get(&expander->shapes, member.name);
            if (unit && !vector_push(expander->scratch, &unit->by_optimizer, member, error))
                return false;
        }
    }
    return true;
}

static bool no_shape(struct expander *expander, const char *what, const char *obstacle)
{
    struct loader *loader = expander->loader;
    obstacle = loader->catalog->state_lost ? loader->catalog->state_lost : obstacle;
    error_set(loader->error, ERROR_UNSUPPORTED,
              "LOCAL_STATE_DICT saves no shapes, and %s gives those of %s%s%s",
              loader->base ? "neither optimizer_0 nor the base model" : "no optimizer state", what,
              obstacle ? ": " : "", obstacle ? obstacle : "");
    return error_hint(loader->error, "Give --base the model that training started from, with its weights.");
}

static const struct shape *find_shape(const struct expander *expander, const struct tensor *tensor,
                                      uint64_t count, uint64_t other_count)
{
    const struct tensor *in_base = catalog_find_in_base(expander->loader->base, tensor->name);
    const struct shape *shapes[] = { map_get(&expander->shapes, tensor->name),
                                     in_base ? &in_base->values->shape : NULL };
    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        if (shapes[i] && (shape_count(shapes[i]) == count || shape_count(shapes[i]) == other_count))
            return shapes[i];
    return NULL;
}

/* A buffer is whole on every rank. A parameter's parts can look like that only if it is cut in equal ones. */
static bool looks_like_buffer(const struct plain_tensor *plain, const struct unit *unit)
{
    const struct array *first = plain->parts.items[0];
    if (!unit || first->shape.rank != 1 || first->dtype != unit->flat->values->dtype)
        return true;
    bool is_even = !plain->is_view_of_flat;
    vector_each (part, &plain->parts)
        is_even &= (*part)->count == first->count;
    return is_even;
}

/* With use_orig_params, each rank also saves its part of each parameter, by name. */
static bool join_parts(struct expander *expander, struct tensor *tensor, const struct plain_tensor *plain)
{
    struct loader *loader = expander->loader;
    struct unit *unit = unit_of(expander, tensor->name);
    uint64_t total = 0, each = plain->parts.items[0]->count;
    vector_each (part, &plain->parts)
        total += (*part)->count;
    bool may_be_buffer = looks_like_buffer(plain, unit);
    const struct shape *shape = find_shape(expander, tensor, total, may_be_buffer ? each : total);
    bool is_trained = map_get(&expander->shapes, tensor->name) != NULL;
    if (may_be_buffer && !(unit && shape && shape_count(shape) == total && (total != each || is_trained)))
        return true;
    if (!shape)
        return no_shape(expander, tensor->name, NULL);
    const struct array *joined =
        array_concat(plain->parts.items, plain->parts.count, 0, loader->arena, loader->error);
    unit->has_named_parts = true;
    for (unsigned i = 0; i < ALIGNMENTS; i++)
        unit->named_ends[i] = (divide_up(unit->named_ends[i], 1U << i) << i) + total;
    return (tensor->values = array_range(joined, 0, shape, loader->arena, loader->error)) ||
           error_prefix(loader->error, "%s", tensor->name);
}

/* Two names are one parameter if their parts are the same elements on every rank. */
static const char *describe_place(struct expander *expander, const struct plain_tensor *plain)
{
    vector_each (each, &plain->parts) {
        const struct array *part = *each;
        if (part->count && part->kind == ARRAY_STORED)
            return arena_format(expander->scratch, expander->loader->error,
                                "%p %" PRIu64 " %" PRIu64 " %" PRIu64, (const void *)part->stored.blob->file,
                                part->stored.blob->offset, part->stored.offset, part->count);
    }
    return "";
}

static bool join_named_parts(struct expander *expander)
{
    struct catalog *catalog = expander->loader->catalog;
    struct map owners = { 0 };
    vector_each (each, &catalog->tensors) {
        const struct plain_tensor *plain = map_get(expander->plain, (*each)->name);
        if (!plain || text_ends_with((*each)->name, "_flat_param"))
            continue;
        const char *place = describe_place(expander, plain);
        const struct tensor *owner = place && *place ? map_get(&owners, place) : NULL;
        if (owner)
            tensor_tie(*each, owner);
        else if (!place || !map_put(&owners, expander->scratch, place, *each, expander->loader->error) ||
                 !join_parts(expander, *each, plain))
            return false;
    }
    return true;
}

static bool group_by_module(struct expander *expander, struct map *modules)
{
    struct error *error = expander->loader->error;
    vector_each (each, &expander->loader->base->tensors) {
        const char *name = (*each)->name, *dot = strrchr(name, '.');
        const char *path = arena_string(expander->scratch, name, dot ? (size_t)(dot - name) : 0, error);
        tensor_list *members = map_ensure(modules, expander->scratch, path, sizeof *members, error);
        if (!members || (!(*each)->tied_to && !vector_push(expander->scratch, members, *each, error)))
            return false;
    }
    return true;
}

/* The files give the order of the modules, but not that of the parameters inside one. */
static bool add_module_from_base(struct expander *expander, const char *path, const tensor_list *tensors)
{
    struct loader *loader = expander->loader;
    struct member members[2];
    struct unit *unit = NULL;
    size_t count = 0;
    vector_each (tensor, tensors) {
        const char *dot = strrchr((*tensor)->name, '.');
        const char *name = arena_format(expander->scratch, loader->error, "%s%s%s", path, *path ? "." : "",
                                        dot ? dot + 1 : (*tensor)->name);
        if (!name)
            return false;
        struct unit *own = catalog_find(loader->catalog, name) ? NULL : unit_of(expander, name);
        if (!own)
            continue; /* a buffer */
        unit = own;
        members[count++ % 2] = (struct member){ name, &(*tensor)->values->shape };
    }
    if (count == 2 && text_ends_with(members[0].name, ".bias")) {
        struct member bias = members[0];
        members[0] = members[1];
        members[1] = bias;
    }
    if (count > 2 || (count == 2 && !(text_ends_with(members[0].name, ".weight") &&
                                      text_ends_with(members[1].name, ".bias"))))
        return (unit->base_obstacle = arena_format(expander->scratch, loader->error,
                                                   "the parameters of %s fit in more than one order",
                                                   *path ? path : "the root"));
    for (size_t i = 0; i < count; i++)
        if (!vector_push(expander->scratch, &unit->by_base, members[i], loader->error))
            return false;
    return true;
}

static bool read_base(struct expander *expander)
{
    struct map modules = { 0 };
    if (!expander->loader->base || !group_by_module(expander, &modules))
        return !expander->loader->base;
    vector_each (path, &expander->loader->catalog->modules) {
        const tensor_list *tensors = map_get(&modules, *path);
        if (!tensors && strchr(*path, '.'))
            tensors = map_get(&modules, strchr(*path, '.') + 1);
        if (tensors && !add_module_from_base(expander, *path, tensors))
            return false;
    }
    return true;
}

static bool fills(const member_list *members, uint64_t length)
{
    vector_each (member, members) {
        if (!member->shape || shape_count(member->shape) > length)
            return false;
        length -= shape_count(member->shape);
    }
    return length == 0;
}

static bool cut_unit(struct expander *expander, const struct unit *unit, size_t ranks)
{
    struct loader *loader = expander->loader;
    const struct array *flat = unit->flat->values;
    for (unsigned i = 0; unit->has_named_parts && i < ALIGNMENTS; i++)
        if (unit->named_ends[i] <= flat->count && flat->count - unit->named_ends[i] < ranks)
            return true;
    if (unit->has_named_parts)
        return no_shape(expander, unit->flat->name, "its named parts do not add up to it");
    const member_list *members = &unit->by_optimizer;
    if (!fills(members, flat->count))
        members = &unit->by_base;
    if (!fills(members, flat->count) || (members == &unit->by_base && unit->base_obstacle))
        return no_shape(expander, unit->flat->name,
                        unit->base_obstacle ? unit->base_obstacle
                        : loader->base      ? "the sizes do not add up"
                                            : NULL);
    uint64_t start = 0;
    vector_each (member, members) {
        if (!catalog_add(loader->catalog, member->name,
                         array_range(flat, start, member->shape, loader->arena, loader->error),
                         loader->error))
            return false;
        start += shape_count(member->shape);
    }
    return true;
}

static bool cut_units(struct expander *expander)
{
    vector_each (unit, &expander->units) {
        if (!cut_unit(expander, *unit, expander->loader->catalog->ranks))
            return false;
        (*unit)->flat->name = NULL;
    }
    return true;
}

/* verify can read a unit's values without knowing where each parameter starts. */
static bool leave_units_whole(struct expander *expander)
{
    struct loader *loader = expander->loader;
    if (!optimizer_state_excuse(loader, false))
        return false;
    vector_each (unit, &expander->units) {
        struct tensor *flat = (*unit)->flat;
        flat->is_own_parameter = true;
        if (flat->name &&
            !(flat->name = arena_format(loader->arena, loader->error, "%s (uncut)", flat->name)))
            return false;
    }
    vector_each (tensor, &loader->catalog->tensors)
        if (!(*tensor)->values->count) /* a parameter of which the first rank has no part */
            (*tensor)->name = NULL;
    return catalog_reindex(loader->catalog, loader->error);
}

bool flat_params_expand(struct loader *loader, const struct folder *folder, const struct map *plain)
{
    CLEANUP(dcp_close) struct dcp dcp = { 0 };
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct expander expander = { .loader = loader, .scratch = &scratch, .plain = plain };
    const struct value *optimizer;
    if (!dcp_open_optimizer(&dcp, loader, folder, "optimizer_0", &optimizer) || !find_units(&expander) ||
        !read_optimizer(&expander, optimizer))
        return error_prefix(loader->error, "%s", folder->path);
    if (join_named_parts(&expander) && read_base(&expander) && cut_units(&expander))
        return catalog_reindex(loader->catalog, loader->error) && dcp_read_optimizer(&dcp, loader, optimizer);
    if (loader->keeps_evidence && loader->error->kind == ERROR_UNSUPPORTED)
        return leave_units_whole(&expander);
    return error_prefix(loader->error, "%s", folder->path);
}
