#include "format/state_dict.h"

#include "base/text.h"
#include "container/torch_tensor.h"

#include <string.h>

const char *name_unwrap(const char *name, struct arena *arena, struct error *error)
{
    static const char *const wrappers[] = { "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module",
                                            "_forward_module" };
    if (!name)
        return error_null(error, ERROR_CORRUPT, "a tensor's name is not text");
    char *unwrapped = arena_array(arena, strlen(name) + 2, 1, error), *end = unwrapped;
    for (const char *part = name; unwrapped;) {
        size_t size = strcspn(part, ".");
        bool is_wrapper = false;
        for (size_t i = 0; i < COUNT_OF(wrappers); i++)
            is_wrapper |= size == strlen(wrappers[i]) && text_after(part, wrappers[i]);
        if (!is_wrapper) {
            end = mempcpy(end, part, size);
            *end++ = '.';
        }
        if (!part[size]) {
            end[end > unwrapped ? -1 : 0] = '\0';
            break;
        }
        part += size + 1;
    }
    return unwrapped;
}

bool state_dict_find_tie(struct state_dict *state, struct tensor *tensor, const struct stored_tensor *stored)
{
    struct error *error = state->loader->error;
    if (!shape_count(&stored->shape) && !state->ties_empty)
        return true;
    const char *place = arena_format(state->scratch, error, "%p %" PRIx64 " %" PRIx64 " %d %" PRIx64 " %s %s",
                                     (const void *)stored->blob.file, stored->blob.offset, stored->offset,
                                     stored->dtype, stored->flipped_bits, shape_text(&stored->shape).text,
                                     shape_text(&stored->strides).text);
    if (!place)
        return false;
    const struct tensor *owner = map_get(&state->owners, place);
    if (!owner)
        return map_put(&state->owners, state->scratch, place, tensor, error);
    tensor->tied_to = owner->name;
    return true;
}

/* Anything else in a state_dict might hold weights, and so must be read or refused. */
static bool is_setting(const char *name, const struct value *value)
{
    if (torch_is_tensor(value))
        return false;
    return strstr(name, "_extra_state") || (value->kind != VALUE_OBJECT && value->kind != VALUE_STORAGE &&
                                            !torch_is_tensor(value_at(value, 0)) && !value_is_dict(value));
}

bool state_dict_add(struct state_dict *state, const char *name, const struct value *value)
{
    struct error *error = state->loader->error;
    if (!(name = name_unwrap(name, state->scratch, error)))
        return false;
    if (is_setting(name, value))
        return true;
    struct stored_tensor *stored = arena_new(state->scratch, struct stored_tensor, error);
    if (!stored || !torch_tensor_parse(value, stored, error))
        return error_prefix(error, "%s", name);
    struct tensor *tensor =
        catalog_add(state->catalog, name, array_stored(stored, state->loader->arena, error), error);
    return tensor && map_put(&state->origins, state->scratch, tensor->name, stored, error) &&
           state_dict_find_tie(state, tensor, stored);
}

bool state_dict_add_all(struct state_dict *state, const char *prefix, const struct value *dict)
{
    struct error *error = state->loader->error;
    if (!value_is_dict(dict))
        return error_set(error, ERROR_CORRUPT, "holds no state_dict");
    if (!format_check_tensors(state->catalog->tensors.count + value_pairs(dict), error))
        return false;
    for (size_t i = 0; i < value_pairs(dict); i++) {
        const char *name = value_text(value_key(dict, i));
        if (name && *prefix && !(name = arena_format(state->scratch, error, "%s%s", prefix, name)))
            return false;
        if (!state_dict_add(state, name, value_item(dict, i)))
            return false;
    }
    return true;
}

bool state_dict_read_modules(struct catalog *catalog, const struct value *dict, struct error *error)
{
    const struct value *modules = value_get(value_state(dict), "_metadata");
    const char *previous = NULL;
    for (size_t i = 0; i < value_pairs(modules); i++) {
        const char *path = name_unwrap(value_text(value_key(modules, i)), catalog->arena, error);
        /* A wrapper and the module in it have one path once unwrapped. */
        if (!path ||
            (!text_equals(path, previous) && !vector_push(catalog->arena, &catalog->modules, path, error)))
            return false;
        previous = path;
    }
    return true;
}
