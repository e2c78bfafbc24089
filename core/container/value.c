#include "container/value.h"

#include "base/text.h"

#include <string.h>

static bool has_kind(const struct value *value, enum value_kind kind)
{
    return value && value->kind == kind;
}

struct value *value_new(enum value_kind kind, struct arena *arena, struct error *error)
{
    struct value *value = arena_new(arena, struct value, error);
    if (value)
        value->kind = kind;
    return value;
}

bool value_append(struct value *container, struct value *item, struct arena *arena, struct error *error)
{
    /* No capacity is stored: the items move to a larger array whenever the count is a power of two. */
    uint32_t count = container->count;
    if (count == INT32_MAX)
        return error_set(error, ERROR_UNSUPPORTED, "has a list of more than %d items", INT32_MAX);
    if (count != 1 && (count & (count - 1)) == 0) {
        struct value **items = arena_array(arena, count ? 2 * (size_t)count : 2, sizeof *items, error);
        if (!items)
            return false;
        if (count)
            memcpy(items, container->items, count * sizeof *items);
        container->items = items;
    }
    container->items[container->count++] = item;
    return true;
}

const char *value_text(const struct value *value)
{
    return has_kind(value, VALUE_TEXT) ? value->text : NULL;
}

int64_t value_integer(const struct value *value, int64_t otherwise)
{
    return has_kind(value, VALUE_INTEGER) || has_kind(value, VALUE_BOOL) ? value->integer : otherwise;
}

bool value_is_none(const struct value *value)
{
    return !value || value->kind == VALUE_NONE;
}

const char *value_class(const struct value *value)
{
    if (has_kind(value, VALUE_OBJECT))
        value = value->object->callable;
    return has_kind(value, VALUE_GLOBAL) ? value->text : NULL;
}

bool value_is_a(const struct value *value, const char *class_name)
{
    return text_equals(value_class(value), class_name);
}

const struct value *value_argument(const struct value *object, size_t index)
{
    const struct value *arguments = has_kind(object, VALUE_OBJECT) ? object->object->arguments : NULL;
    return has_kind(arguments, VALUE_LIST) && index < arguments->count ? arguments->items[index] : NULL;
}

const struct value *value_state(const struct value *object)
{
    return has_kind(object, VALUE_OBJECT) ? object->object->state : NULL;
}

static const struct value *as_list(const struct value *value)
{
    if (has_kind(value, VALUE_OBJECT))
        value = value_is_a(value, "Size") || value_is_a(value, "set") ? value_argument(value, 0)
                                                                      : value->object->items;
    return has_kind(value, VALUE_LIST) ? value : NULL;
}

bool value_is_list(const struct value *value)
{
    return as_list(value) != NULL;
}

size_t value_length(const struct value *list)
{
    list = as_list(list);
    return list ? list->count : 0;
}

const struct value *value_at(const struct value *list, size_t index)
{
    list = as_list(list);
    return list && index < list->count ? list->items[index] : NULL;
}

bool value_shape(const struct value *list, struct shape *shape, struct error *error)
{
    *shape = (struct shape){ 0 };
    if (!(list = as_list(list)))
        return error_set(error, ERROR_CORRUPT, "has no list of sizes where one belongs");
    for (size_t d = 0; d < list->count; d++)
        if (!shape_append(shape, value_integer(list->items[d], -1), error))
            return false;
    return true;
}

static const struct value *as_dict(const struct value *value)
{
    if (has_kind(value, VALUE_OBJECT))
        value = value->object->items;
    return has_kind(value, VALUE_DICT) ? value : NULL;
}

bool value_is_dict(const struct value *value)
{
    return as_dict(value) || value_is_a(value, "OrderedDict");
}

size_t value_pairs(const struct value *dict)
{
    dict = as_dict(dict);
    return dict ? dict->count / 2 : 0;
}

const struct value *value_key(const struct value *dict, size_t index)
{
    dict = as_dict(dict);
    return dict && index < dict->count / 2 ? dict->items[2 * index] : NULL;
}

const struct value *value_item(const struct value *dict, size_t index)
{
    dict = as_dict(dict);
    return dict && index < dict->count / 2 ? dict->items[2 * index + 1] : NULL;
}

static const struct value *dict_get(const struct value *dict, const char *key)
{
    dict = as_dict(dict);
    /* Backwards, since the last of a repeated key wins. */
    for (size_t i = dict ? dict->count / 2 : 0; i-- > 0;)
        if (text_equals(value_text(dict->items[2 * i]), key))
            return dict->items[2 * i + 1];
    return NULL;
}

const struct value *value_get(const struct value *value, const char *key)
{
    /* A class with slots saves a pair: its dict, then its slots. */
    const struct value *state = value_state(value);
    const struct value *found = dict_get(value, key);
    found = found ? found : dict_get(state, key);
    found = found ? found : dict_get(value_at(state, 1), key);
    return found ? found : dict_get(value_at(state, 0), key);
}
