#include "catalog/parameter_state.h"

#include "base/text.h"

#include <string.h>

enum { MAX_MOMENTS = 16, MAX_MOMENT_NAME_BYTES = 64 };

/* Transforms rename a tensor and copy it, but a trained one keeps its values. */
bool catalog_read_state(struct catalog *catalog, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    const struct late_state *late = catalog->late_state;
    struct map by_values = { 0 };
    if (!late || catalog->state_lost)
        return true;
    if (!late->read(late, error))
        return false;
    vector_each (tensor, &late->as_read->tensors) {
        const char *address = arena_format(&scratch, error, "%p", (const void *)(*tensor)->values);
        if (!address ||
            ((*tensor)->state && !map_put(&by_values, &scratch, address, (*tensor)->state, error)))
            return false;
    }
    vector_each (tensor, &catalog->tensors) {
        const char *address = arena_format(&scratch, error, "%p", (const void *)(*tensor)->values);
        if (!address)
            return false;
        (*tensor)->state = map_get(&by_values, address);
    }
    catalog->state_lost = late->as_read->state_lost;
    catalog->late_state = NULL;
    return true;
}

struct parameter_state *tensor_state(struct tensor *tensor, struct arena *arena, struct error *error)
{
    if (!tensor->state)
        tensor->state =
            arena_copy(arena, &(struct parameter_state){ .step = NO_STEP }, sizeof *tensor->state, error);
    return tensor->state;
}

const struct array *tensor_moment(const struct tensor *tensor, const char *name)
{
    for (size_t i = 0; tensor->state && i < tensor->state->moments.count; i++)
        if (text_equals(tensor->state->moments.items[i].name, name))
            return tensor->state->moments.items[i].values;
    return NULL;
}

bool tensor_add_moment(struct tensor *tensor, const char *name, const struct array *values,
                       struct arena *arena, struct error *error)
{
    /* It becomes a file's name. */

    size_t size = strspn(name, TEXT_WORD_CHARACTERS);
    struct parameter_state *state = values ? tensor_state(tensor, arena, error) : NULL;
    if (!state)
        return error_prefix(error, "%s of %s", name, tensor->name);
    if (!size || name[size] || size > MAX_MOMENT_NAME_BYTES || state->moments.count == MAX_MOMENTS ||
        tensor_moment(tensor, name))
        return error_set(error, ERROR_UNSUPPORTED, "the optimizer's state of %s has the unusable key %s",
                         tensor->name, name);
    if (!shape_equals(&values->shape, &tensor->values->shape) ||
        !(dtype_is_castable(values->dtype) || values->dtype == DTYPE_F64))
        return error_set(
            error, ERROR_UNSUPPORTED, "the optimizer's %s of %s is %s %s, not one float for each weight",
            name, tensor->name, dtype_name(values->dtype, SPELLING_USER), shape_text(&values->shape).text);
    struct moment moment = { arena_string(arena, name, size, error), values };
    return moment.name && vector_push(arena, &state->moments, moment, error);
}
