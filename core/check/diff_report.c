/* What `ckptfs diff --json` prints. */
#include "check/comparison.h"

#include "container/json.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

struct layer {
    const char *name;
    struct change change;
};

typedef VECTOR(struct layer *) layer_list;

static bool add_change(cJSON *entry, const struct change *change, struct error *error)
{
    return json_add(entry, "changed", json_create_integer((int64_t)change->changed), error) &&
           json_add(entry, "not_finite", json_create_integer((int64_t)change->not_finite), error) &&
           json_add(entry, "largest_change", json_create_real(change->largest), error) &&
           json_add(entry, "relative_change", json_create_real(change_relative(change)), error);
}

/* A name up to and with its first number, or else its module's. */
static size_t layer_name_size(const char *name)
{
    for (const char *part = name; *part; part += strcspn(part, "."), part += *part == '.')
        if (isdigit((unsigned char)*part))
            return (size_t)(part - name) + strcspn(part, ".");
    const char *dot = strrchr(name, '.');
    return dot ? (size_t)(dot - name) : strlen(name);
}

static int compare_layers(const void *a, const void *b)
{
    return strverscmp((*(struct layer *const *)a)->name, (*(struct layer *const *)b)->name);
}

static bool sum_layers(const pair_list *pairs, layer_list *layers, struct arena *arena, struct error *error)
{
    struct map by_name = { 0 };
    vector_each (pair, pairs) {
        if (!pair->is_measured)
            continue;
        size_t size = layer_name_size(pair->name);
        struct layer *layer = map_get_prefix(&by_name, pair->name, size);
        if (!layer && !((layer = arena_new(arena, struct layer, error)) &&
                        (layer->name = arena_string(arena, pair->name, size, error)) &&
                        map_put(&by_name, arena, layer->name, layer, error) &&
                        vector_push(arena, layers, layer, error)))
            return false;
        change_add(&layer->change, &pair->change);
    }
    if (layers->count)
        qsort(layers->items, layers->count, sizeof *layers->items, compare_layers);
    return true;
}

static bool add_layers(const pair_list *pairs, cJSON *report, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    layer_list layers = { 0 };
    struct change total = { 0 };
    cJSON *list = cJSON_CreateArray(), *entry;
    if (!json_add(report, "layers", list, error) || !sum_layers(pairs, &layers, &scratch, error))
        return false;
    vector_each (layer, &layers) {
        change_add(&total, &(*layer)->change);
        if (!json_append(list, entry = cJSON_CreateObject(), error) ||
            !json_add(entry, "name", json_create_text((*layer)->name), error) ||
            !add_change(entry, &(*layer)->change, error))
            return false;
    }
    return json_add(report, "total", entry = cJSON_CreateObject(), error) && add_change(entry, &total, error);
}

static const char *status_of(const struct pair *pair)
{
    if (!pair->first || !pair->second)
        return pair->first ? "only_first" : "only_second";
    if (!shape_equals(&pair->first->shape, &pair->second->shape))
        return "other_shape";
    if (pair->first->dtype != pair->second->dtype)
        return "other_dtype";
    return pair->change.changed ? "changed" : "same";
}

static bool add_side(cJSON *entry, const char *key, const struct array *array, struct error *error)
{
    cJSON *side = array ? cJSON_CreateObject() : cJSON_CreateNull();
    return json_add(entry, key, side, error) &&
           (!array ||
            (json_add(side, "dtype", json_create_text(dtype_name(array->dtype, SPELLING_USER)), error) &&
             json_add(side, "shape", json_create_shape(&array->shape), error)));
}

static bool append_pair(cJSON *list, const struct pair *pair, struct error *error)
{
    cJSON *entry = cJSON_CreateObject();
    return json_append(list, entry, error) && json_add(entry, "name", json_create_text(pair->name), error) &&
           json_add(entry, "status", json_create_text(status_of(pair)), error) &&
           add_side(entry, "first", pair->first, error) && add_side(entry, "second", pair->second, error) &&
           (!pair->is_measured || add_change(entry, &pair->change, error));
}

/* What cannot be measured comes first, and then the largest relative change. */
static int compare_pairs(const void *a, const void *b)
{
    const struct pair *x = a, *y = b;
    double x_change = change_relative(&x->change), y_change = change_relative(&y->change);
    if (x->is_measured != y->is_measured)
        return x->is_measured - y->is_measured;
    return x_change != y_change ? (x_change < y_change) - (x_change > y_change)
                                : strverscmp(x->name, y->name);
}

bool diff_report(pair_list *pairs, cJSON *report, struct error *error)
{
    uint64_t differing = 0;
    vector_each (pair, pairs)
        differing += strcmp(status_of(pair), "same") != 0;
    cJSON *list;
    if (!json_add(report, "same", cJSON_CreateBool(!differing), error) ||
        !json_add(report, "differing", json_create_integer((int64_t)differing), error) ||
        !add_layers(pairs, report, error) || !json_add(report, "tensors", list = cJSON_CreateArray(), error))
        return false;
    if (pairs->count)
        qsort(pairs->items, pairs->count, sizeof *pairs->items, compare_pairs);
    vector_each (pair, pairs)
        if (!append_pair(list, pair, error))
            return false;
    return true;
}
