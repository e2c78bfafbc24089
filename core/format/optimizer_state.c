#include "format/optimizer_state.h"

#include "base/text.h"
#include "catalog/parameter_state.h"
#include "container/torch_tensor.h"
#include "format/groups.h"

#include <string.h>

bool optimizer_state_excuse(struct loader *loader, bool is_read)
{
    struct catalog *catalog = loader->catalog;
    if (is_read || catalog->state_lost)
        return true;
    catalog->evidence.state_error = loader->error->kind;
    catalog->state_lost =
        arena_string(loader->arena, loader->error->message, strlen(loader->error->message), loader->error);
    return catalog->state_lost != NULL;
}

bool optimizer_state_add(struct loader *loader, struct tensor *tensor, const char *key,
                         const struct value *value, state_tensor_reader *read, void *context)
{
    bool is_tensor = value->kind == VALUE_STAND_IN || torch_is_tensor(value);
    if (!text_equals(key, "step"))
        return !key || !is_tensor ||
               tensor_add_moment(tensor, key, read(context, value), loader->arena, loader->error);
    struct parameter_state *state = tensor_state(tensor, loader->arena, loader->error);
    double step;
    if (state && torch_number(value, &step) && step_from_number(step) != NO_STEP)
        state->step = step_from_number(step);
    return state && (value->kind != VALUE_STAND_IN || (state->step_tensor = read(context, value)));
}

/* FSDP1 on a CPU, gathering with offload_to_cpu, writes one moment over the other. */
static bool check_distinct(struct loader *loader, const struct tensor *tensor)
{
    const struct array *first = tensor_moment(tensor, "exp_avg"),
                       *second = tensor_moment(tensor, "exp_avg_sq");
    bool are_stored = first && second && first->kind == ARRAY_STORED && second->kind == ARRAY_STORED;
    return !are_stored || !blob_same(first->stored.blob, second->stored.blob) ||
           first->stored.offset != second->stored.offset ||
           error_set(loader->error, ERROR_CORRUPT,
                     "%s: its exp_avg was overwritten with its exp_avg_sq while saving",
                     first->stored.blob->file->path);
}

bool optimizer_state_read_named(struct loader *loader, const struct value *optimizer,
                                state_tensor_reader *read, void *context)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    const struct value *states = value_get(optimizer, "state");
    for (size_t i = 0; i < value_pairs(states); i++) {
        const struct value *state = value_item(states, i);
        const char *name = value_text(value_key(states, i));
        struct tensor *tensor = name ? groups_find_parameter(loader->catalog, name, &scratch) : NULL;
        if (!tensor)
            return error_set(loader->error, ERROR_UNSUPPORTED, "the optimizer's state %s%s",
                             name ? "names what the model lacks, " : "has no names", name ? name : "");
        for (size_t k = 0; k < value_pairs(state); k++)
            if (!optimizer_state_add(loader, tensor, value_text(value_key(state, k)), value_item(state, k),
                                     read, context))
                return false;
        if (!check_distinct(loader, tensor))
            return false;
    }
    return true;
}

const struct value *optimizer_state_by_id(const struct value *state, int64_t id)
{
    /* The ids nearly always count from 0. */
    if (id >= 0 && value_integer(value_key(state, (size_t)id), -1) == id)
        return value_item(state, (size_t)id);
    for (size_t i = 0; id >= 0 && i < value_pairs(state); i++)
        if (value_integer(value_key(state, i), -1) == id)
            return value_item(state, i);
    return NULL;
}
