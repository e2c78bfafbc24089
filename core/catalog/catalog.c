#include "catalog/catalog.h"

#include "base/text.h"

#include <string.h>

enum { MAX_NAME_BYTES = 4096 };

struct catalog *catalog_new(struct arena *arena, struct error *error)
{
    struct catalog empty = { .arena = arena, .ranks = 1, .step = NO_STEP };
    return arena_copy(arena, &empty, sizeof empty, error);
}

static bool insert(struct catalog *catalog, struct tensor *tensor, struct error *error)
{
    if (catalog_find(catalog, tensor->name))
        return error_set(error, ERROR_CORRUPT, "two tensors are named %s", tensor->name);
    if (catalog->tensors.count == MAX_TENSORS)
        return error_set(error, ERROR_UNSUPPORTED, "has more than the limit of %d tensors", MAX_TENSORS);
    return map_put(&catalog->by_name, catalog->arena, tensor->name, tensor, error) &&
           vector_push(catalog->arena, &catalog->tensors, tensor, error);
}

struct catalog *catalog_copy(const struct catalog *catalog, struct error *error)
{
    struct catalog *copy = arena_copy(catalog->arena, catalog, sizeof *catalog, error);
    if (!copy)
        return NULL;
    memset(&copy->tensors, 0, sizeof copy->tensors);
    copy->by_name = (struct map){ 0 };
    /* With no room left, adding to a list moves it, and the original's stays as it is. */
    copy->notes.capacity = copy->notes.count;
    copy->groups.capacity = copy->groups.count;
    copy->modules.capacity = copy->modules.count;
    vector_each (each, &catalog->tensors) {
        struct tensor *tensor = arena_copy(catalog->arena, *each, sizeof **each, error);
        if (!tensor || !insert(copy, tensor, error))
            return NULL;
    }
    return copy;
}

struct tensor *catalog_add_like(struct catalog *catalog, const char *name, const struct tensor *like,
                                struct error *error)
{
    if (!name)
        return NULL;
    size_t size = strlen(name);
    if (size > MAX_NAME_BYTES || !text_is_utf8(name, size) || text_equals(name, "__metadata__"))
        return error_null(error, ERROR_CORRUPT, "a safetensors file cannot have a tensor named %.200s", name);
    struct tensor *tensor = arena_copy(catalog->arena, like, sizeof *like, error);
    return tensor && (tensor->name = arena_string(catalog->arena, name, size, error)) &&
                   insert(catalog, tensor, error)
               ? tensor
               : NULL;
}

struct tensor *catalog_add(struct catalog *catalog, const char *name, const struct array *values,
                           struct error *error)
{
    if (!values) {
        if (name)
            error_prefix(error, "%s", name);
        return NULL;
    }
    struct tensor tensor = { .values = values, .working_dtype = values->dtype, .group = NO_GROUP };
    return catalog_add_like(catalog, name, &tensor, error);
}

struct tensor *catalog_find(const struct catalog *catalog, const char *name)
{
    return catalog && name ? map_get(&catalog->by_name, name) : NULL;
}

struct tensor *catalog_find_in_base(const struct catalog *base, const char *name)
{
    struct tensor *tensor = catalog_find(base, name);
    const char *dot = name ? strchr(name, '.') : NULL;
    return tensor || !dot ? tensor : catalog_find(base, dot + 1);
}

bool catalog_list_names(const struct catalog *catalog, text_list *names, struct arena *arena,
                        struct error *error)
{
    vector_each (tensor, &catalog->tensors)
        if (!vector_push(arena, names, (*tensor)->name, error))
            return false;
    return true;
}

void catalog_clear(struct catalog *catalog)
{
    catalog->tensors.count = 0;
    catalog->by_name = (struct map){ 0 };
}

bool catalog_reindex(struct catalog *catalog, struct error *error)
{
    struct catalog before = *catalog;
    catalog_clear(catalog);
    vector_each (each, &before.tensors) {
        struct tensor *tensor = *each, *original = catalog_find(&before, tensor->tied_to);
        if (original)
            tensor->tied_to = original->name;
        if (tensor->name && !insert(catalog, tensor, error))
            return false;
    }
    return true;
}

void tensor_tie(struct tensor *copy, const struct tensor *original)
{
    const char *name = copy->name;
    *copy = *original;
    copy->name = name;
    copy->tied_to = original->tied_to ? original->tied_to : original->name;
    copy->is_own_parameter = false;
}

void catalog_refresh_ties(struct catalog *catalog)
{
    vector_each (each, &catalog->tensors) {
        const struct tensor *original = catalog_find(catalog, (*each)->tied_to);
        if (original)
            tensor_tie(*each, original);
        if (text_equals((*each)->tied_to, (*each)->name))
            (*each)->tied_to = NULL;
    }
}

bool catalog_note(struct catalog *catalog, const char *note, struct error *error)
{
    return note && vector_push(catalog->arena, &catalog->notes, note, error);
}

enum dtype catalog_main_dtype(const struct catalog *catalog)
{
    uint64_t elements[DTYPE_COUNT] = { 0 };
    enum dtype main = DTYPE_NONE;
    vector_each (tensor, &catalog->tensors) {
        enum dtype dtype = (*tensor)->working_dtype;
        if (!dtype_is_castable(dtype))
            continue;
        elements[dtype] += (*tensor)->values ? (*tensor)->values->count + 1 : 1;
        main = elements[dtype] > elements[main] ? dtype : main;
    }
    return main;
}
