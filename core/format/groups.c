#include "format/groups.h"

#include "base/text.h"
#include "container/json.h"
#include "container/torch_tensor.h"
#include "format/state_dict.h"

#include <stdio.h>
#include <string.h>

enum { MAX_SETTINGS = 256, MAX_SETTING_ITEMS = 16, MAX_SETTING_BYTES = 1024 };

static bool is_short_text(const char *text)
{
    return text && strlen(text) <= MAX_SETTING_BYTES && text_is_utf8(text, strlen(text));
}

static cJSON *scalar_to_json(const struct value *value)
{
    double number;
    if (value->kind == VALUE_BOOL)
        return cJSON_CreateBool(value->integer != 0);
    if (value->kind == VALUE_INTEGER)
        return json_create_integer(value->integer);
    if (torch_number(value, &number))
        return json_create_real(number);
    const char *text = value->kind == VALUE_GLOBAL ? value->text : value_text(value);
    return is_short_text(text) ? cJSON_CreateString(text) : cJSON_CreateNull();
}

static bool add_setting(cJSON *settings, const char *key, const struct value *value, struct error *error)
{
    if (!value_is_list(value))
        return json_set(settings, key, scalar_to_json(value), error);
    if (value_length(value) > MAX_SETTING_ITEMS)
        return true;
    cJSON *list = cJSON_CreateArray();
    bool is_added = json_set(settings, key, list, error);
    for (size_t i = 0; is_added && i < value_length(value); i++)
        is_added = json_append(list, scalar_to_json(value_at(value, i)), error);
    return is_added;
}

bool groups_add(struct catalog *catalog, const struct value *group, struct error *error)
{
    CLEANUP(json_free) cJSON *settings = cJSON_CreateObject();
    for (size_t i = 0; i < value_pairs(group) && i < MAX_SETTINGS; i++) {
        const char *key = value_text(value_key(group, i));
        if (is_short_text(key) && !text_equals(key, "params") && !text_equals(key, "param_names") &&
            !add_setting(settings, key, value_item(group, i), error))
            return false;
    }
    const char *text = json_print(settings, false, catalog->arena, error);
    return text && vector_push(catalog->arena, &catalog->groups, text, error);
}

size_t groups_count(const struct value *optimizer)
{
    const struct value *groups = value_get(optimizer, "param_groups");
    return value_length(groups) + value_pairs(groups);
}

const struct value *groups_at(const struct value *optimizer, size_t index)
{
    const struct value *groups = value_get(optimizer, "param_groups");
    char key[24];
    snprintf(key, sizeof key, "%zu", index);
    return value_is_list(groups) ? value_at(groups, index) : value_get(groups, key);
}

struct tensor *groups_find_parameter(const struct catalog *catalog, const char *name, struct arena *scratch)
{
    struct error ignored;
    if (!(name = name_unwrap(name, scratch, &ignored)))
        return NULL;
    struct tensor *tensor = catalog_find(catalog, name);
    /* An adapter is saved without its name, which the optimizer keeps. */
    const char *adapter = strstr(name, ".default");
    if (!tensor && adapter)
        tensor = catalog_find(catalog, arena_format(scratch, &ignored, "%.*s%s", (int)(adapter - name), name,
                                                    adapter + strlen(".default")));
    return tensor;
}

static bool assign_members(struct catalog *catalog, const struct value *optimizer)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    for (size_t index = 0; index < groups_count(optimizer); index++) {
        const struct value *group = groups_at(optimizer, index), *names = value_get(group, "param_names");
        names = names ? names : value_get(group, "params");
        if (!value_is_list(names))
            return false;
        for (size_t i = 0; i < value_length(names); i++) {
            struct tensor *tensor = groups_find_parameter(catalog, value_text(value_at(names, i)), &scratch);
            if (!tensor || tensor->group != NO_GROUP)
                return false;
            tensor->group = (int)index;
            tensor->position = (unsigned)i;
            tensor->is_own_parameter = true;
        }
    }
    return true;
}

bool groups_read_named(struct loader *loader, const struct value *optimizer)
{
    struct catalog *catalog = loader->catalog;
    if (!assign_members(catalog, optimizer)) {
        vector_each (tensor, &catalog->tensors) {
            (*tensor)->group = NO_GROUP;
            (*tensor)->is_own_parameter = false;
        }
        return true;
    }
    for (size_t index = 0; index < groups_count(optimizer); index++)
        if (!groups_add(catalog, groups_at(optimizer, index), loader->error))
            return false;
    return true;
}
