/* Moments are laid out exactly like the masters. So once a master's recipe is known, with all its ranks,
 * experts and slices, a moment's is the same recipe over other storages. */
#include "format/deepspeed/zero.h"

#include "base/text.h"
#include "catalog/parameter_state.h"
#include "container/torch_tensor.h"
#include "format/groups.h"
#include "format/optimizer_state.h"

/* The state that lies beside one stored part of the masters. */
struct part_state {
    const struct array *master;
    VECTOR(struct moment) moments;
    int64_t step;
    const struct array *unread_step; /* a file has one for each group, and most are never needed */
};

static const char *address_of(struct arena *scratch, const void *pointer, const char *name,
                              struct error *error)
{
    return arena_format(scratch, error, "%p %s", pointer, name);
}

const struct value *zero_state_of(const struct slice *slice, const struct value *inner, size_t flat,
                                  size_t chunk)
{
    if (value_is_list(inner)) /* the elastic form */
        return value_is_list(value_at(inner, flat)) ? value_at(value_at(inner, flat), chunk)
                                                    : value_at(inner, flat);
    const struct value *ids = value_get(groups_at(inner, flat), "params");
    return optimizer_state_by_id(value_get(inner, "state"),
                                 slice->is_stage3 ? (int64_t)flat : value_integer(value_at(ids, chunk), -1));
}

static bool keep_state(struct slice *slice, size_t rank, const struct array *master,
                       const struct value *state)
{
    struct error *error = slice->loader->error;
    struct part_state *part = arena_new(slice->scratch, struct part_state, error);
    const char *address = part ? address_of(slice->scratch, master->stored.blob, "", error) : NULL;
    double step;
    if (!address || !map_put(slice->states, slice->scratch, address, part, error))
        return false;
    part->master = master;
    struct stored_tensor stored;
    struct error ignored;
    const struct value *count = value_get(state, "step");
    if (torch_tensor_parse(count, &stored, &ignored) && stored.dtype == DTYPE_F32 &&
        shape_count(&stored.shape) == 1)
        part->unread_step = array_stored(&stored, slice->scratch, error);
    part->step = !part->unread_step && torch_number(count, &step) ? step_from_number(step) : NO_STEP;
    for (size_t i = 0; i < value_pairs(state); i++) {
        const char *key = value_text(value_key(state, i));
        if (!key || text_equals(key, "step") || !torch_is_tensor(value_item(state, i)))
            continue;
        struct moment moment = { arena_format(slice->scratch, error, "%s", key),
                                 zero_read_part(slice, rank, value_item(state, i)) };
        if (!moment.name || !moment.values || !vector_push(slice->scratch, &part->moments, moment, error))
            return false;
    }
    return true;
}

bool zero_keep_state(struct slice *slice, size_t rank, const struct array *master, const struct value *state)
{
    if (!slice->loader->wants_state || master->kind != ARRAY_STORED)
        return true;
    return optimizer_state_excuse(slice->loader, keep_state(slice, rank, master, state));
}

struct rewriter {
    struct loader *loader;
    struct arena *scratch;
    const struct map *states;
    struct map done; /* parameters share their flat buffer's recipe */
};

static struct part_state *find_part(const struct rewriter *rewriter, const struct array *array)
{
    while (array->kind == ARRAY_VIEW || array->kind == ARRAY_CONCAT) {
        const struct array *next = array->kind == ARRAY_VIEW ? array->view.source : array->concat.parts[0];
        for (size_t i = 1; array->kind == ARRAY_CONCAT && !next->count && i < array->concat.count; i++)
            next = array->concat.parts[i];
        array = next;
    }
    const char *address = array->kind == ARRAY_STORED
                              ? address_of(rewriter->scratch, array->stored.blob, "", rewriter->loader->error)
                              : NULL;
    return address ? map_get(rewriter->states, address) : NULL;
}

static const struct array *rewrite_stored(struct rewriter *rewriter, const struct array *master,
                                          const char *name)
{
    struct loader *loader = rewriter->loader;
    const struct part_state *part = find_part(rewriter, master);
    for (size_t i = 0; part && i < part->moments.count; i++)
        if (text_equals(part->moments.items[i].name, name))
            return array_range(part->moments.items[i].values,
                               master->stored.offset - part->master->stored.offset, &master->shape,
                               loader->arena, loader->error);
    return error_null(loader->error, ERROR_CORRUPT, "%s: lacks it", master->stored.blob->file->path);
}

static const struct array *rewrite(struct rewriter *rewriter, const struct array *master,
                                   const struct moment *like);

static const struct array *rewrite_parts(struct rewriter *rewriter, const struct array *master,
                                         const struct moment *like)
{
    struct loader *loader = rewriter->loader;
    const char *address = address_of(rewriter->scratch, master, like->name, loader->error);
    const struct array *known = address ? map_get(&rewriter->done, address) : NULL;
    if (known || !address)
        return known;
    struct array *copy = arena_copy(loader->arena, master, sizeof *master, loader->error);
    if (!copy || !(copy->concat.parts = arena_array(loader->arena, master->concat.count,
                                                    sizeof *copy->concat.parts, loader->error)))
        return NULL;
    copy->dtype = like->values->dtype;
    for (size_t i = 0; i < master->concat.count; i++)
        if (!(copy->concat.parts[i] = rewrite(rewriter, master->concat.parts[i], like)))
            return NULL;
    return map_put(&rewriter->done, rewriter->scratch, address, copy, loader->error) ? copy : NULL;
}

static const struct array *rewrite(struct rewriter *rewriter, const struct array *master,
                                   const struct moment *like)
{
    struct loader *loader = rewriter->loader;
    const struct array *moment;
    if (!master->count)
        return array_range(like->values, 0, &master->shape, loader->arena, loader->error);
    if (master->kind == ARRAY_VIEW) {
        struct array view = *master;
        view.dtype = like->values->dtype;
        view.view.source = rewrite(rewriter, master->view.source, like);
        return view.view.source ? arena_copy(loader->arena, &view, sizeof view, loader->error) : NULL;
    }
    if (master->kind != ARRAY_CONCAT && master->kind != ARRAY_STORED)
        return error_null(loader->error, ERROR_UNSUPPORTED, "its master is not stored plainly");
    moment = master->kind == ARRAY_CONCAT ? rewrite_parts(rewriter, master, like)
                                          : rewrite_stored(rewriter, master, like->name);
    return !moment || moment->dtype == like->values->dtype
               ? moment
               : error_null(loader->error, ERROR_CORRUPT, "its type differs between ranks");
}

static bool attach_all(struct rewriter *rewriter)
{
    struct loader *loader = rewriter->loader;
    vector_each (each, &loader->catalog->tensors) {
        struct tensor *tensor = *each;
        struct part_state *part =
            tensor->values && !tensor->tied_to ? find_part(rewriter, tensor->values) : NULL;
        if (!part || !part->moments.count)
            continue;
        vector_each (moment, &part->moments)
            if (!tensor_add_moment(tensor, moment->name, rewrite(rewriter, tensor->values, moment),
                                   loader->arena, loader->error))
                return false;
        float step;
        if (part->unread_step && loader->read(part->unread_step, 0, 1, &step, loader->error))
            part->step = step_from_number(step);
        part->unread_step = NULL;
        tensor->state->step = part->step;
    }
    return true;
}

bool zero_attach_states(const struct slice *first)
{
    struct loader *loader = first->loader;
    struct rewriter rewriter = { loader, first->scratch, first->states, { 0 } };
    if (loader->catalog->masters_lost && !loader->catalog->state_lost)
        loader->catalog->state_lost = loader->catalog->masters_lost;
    return !first->states->count || optimizer_state_excuse(loader, attach_all(&rewriter));
}
