/* DeepSpeed can leave frozen parameters out. They never changed, so the base model has them. */
#include "transform/transform.h"

#include "base/text.h"
#include "transform/base_names.h"

#include <string.h>

struct filler {
    struct catalog *catalog;
    const struct catalog *base;
    const struct live_name *loaded; /* for each of the base's tensors */
    struct arena *scratch;
    struct error *error;
    struct map modules;      /* every path of the live model */
    struct map with_tensors; /* the paths that hold a tensor, directly or below */
};

static bool index_modules(struct filler *filler)
{
    vector_each (path, &filler->catalog->modules)
        if (!map_put(&filler->modules, filler->scratch, *path, *path, filler->error))
            return false;
    vector_each (tensor, &filler->catalog->tensors) {
        const char *name = (*tensor)->name;
        for (const char *dot = strchr(name, '.'); dot; dot = strchr(dot + 1, '.')) {
            const char *path = map_get_prefix(&filler->modules, name, (size_t)(dot - name));
            if (path && !map_put(&filler->with_tensors, filler->scratch, path, path, filler->error))
                return false;
        }
    }
    return true;
}

/* Stages 0 and 1 do not record that they excluded anything, but a module of these kinds always has a weight.
 */
static const char *find_emptied_module(const struct filler *filler)
{
    static const char *const weighted[] = { "*.embed_tokens", "*.wte",       "*.word_embeddings",
                                            "lm_head",        "*.q_proj",    "*.o_proj",
                                            "*.up_proj",      "*.down_proj", "*.c_attn",
                                            "*.experts",      "*.c_fc",      "*.self.query",
                                            "*.output.dense", NULL };
    vector_each (path, &filler->catalog->modules)
        if (text_match_any(*path, weighted) && !map_get(&filler->with_tensors, *path))
            return *path;
    return NULL;
}

/* The live name of one of the base's tensors, or NULL if the live model has no place for it. */
static const char *live_name(struct filler *filler, const char *prefix, const char *name)
{
    const char *dot = strrchr(name, '.'), *leaf = dot ? dot + 1 : name;
    const char *path =
        arena_format(filler->scratch, filler->error, "%s%.*s", prefix, (int)(leaf - name), name);
    if (!path ||
        !(!filler->modules.count || !*path || map_get_prefix(&filler->modules, path, strlen(path) - 1)))
        return NULL;
    const char *adapted = arena_format(filler->scratch, filler->error, "%sbase_layer", path);
    const char *saved = arena_format(filler->scratch, filler->error, "%soriginal_module", path);
    const char *inner = adapted && map_get(&filler->modules, adapted) ? "base_layer."
                        : saved && map_get(&filler->modules, saved)   ? "original_module."
                                                                      : "";
    return arena_format(filler->scratch, filler->error, "%s%s%s", path, inner, leaf);
}

/* transformers 5 renames some tensors as it loads them, and earlier releases did not. */
static const char *place_of(struct filler *filler, const char *prefix, size_t index, bool *is_converted)
{
    const char *name = live_name(filler, prefix, filler->loaded[index].name);
    *is_converted = name && filler->loaded[index].is_converted;
    const char *own = filler->base->tensors.items[index]->name;
    const char *unchanged =
        text_equals(own, filler->loaded[index].name) ? NULL : live_name(filler, prefix, own);
    if (!unchanged || (name && !(*is_converted && filler->modules.count)))
        return name;
    *is_converted = false;
    return unchanged;
}

/* What the live model puts before the base's names: PEFT's wrapper, Lightning's attribute, a headless base's
 * parent. It is the one under which the most of them have a module. */
static const char *find_prefix(struct filler *filler)
{
    const char *best = "";
    size_t most = 0;
    vector_each (path, &filler->catalog->modules) {
        size_t depth = 0, found = 0;
        for (const char *dot = strchr(*path, '.'); dot; dot = strchr(dot + 1, '.'))
            depth++;
        if (depth > 3 || strpbrk(*path, "0123456789"))
            continue;
        const char *prefix = arena_format(filler->scratch, filler->error, "%s%s", *path, **path ? "." : "");
        bool is_converted;
        for (size_t i = 0; prefix && i < filler->base->tensors.count; i++)
            found += place_of(filler, prefix, i, &is_converted) != NULL;
        best = found > most ? prefix : best;
        most = found > most ? found : most;
    }
    return best;
}

static bool add_omitted(struct filler *filler, bool adds_names)
{
    struct catalog *catalog = filler->catalog;
    const char *prefix = find_prefix(filler);
    /* DeepSpeed cast them with the rest of the model. */
    struct tensor frozen = { .working_dtype =
                                 catalog->frozen_dtype ? catalog->frozen_dtype : catalog_main_dtype(catalog),
                             .group = NO_GROUP };
    for (size_t i = 0; i < filler->base->tensors.count; i++) {
        bool is_converted;
        const struct tensor *source = filler->base->tensors.items[i];
        const char *name = place_of(filler, prefix, i, &is_converted);
        struct tensor *tensor = catalog_find(catalog, name);
        if (is_converted && (tensor ? !tensor->values : adds_names))
            return error_set(filler->error, ERROR_UNSUPPORTED,
                             "%s was frozen and not saved, and the base model's files lay it out otherwise",
                             name);
        if (name && !tensor && adds_names &&
            !(tensor = catalog_add_like(catalog, name, &frozen, filler->error)))
            return false;
        if (!tensor || tensor->values)
            continue;
        if (!(tensor->values =
                  array_cast(source->values, tensor->working_dtype, catalog->arena, filler->error)))
            return false;
        tensor->working_dtype = tensor->values->dtype;
        tensor->is_from_base = true;
    }
    catalog_refresh_ties(catalog);
    return true;
}

static bool needs_base(const struct filler *filler, const char *name)
{
    error_set(filler->error, ERROR_UNSUPPORTED, "%s%s frozen, and the trainer did not save %s%s",
              name ? name : "some parameters", name ? " was" : " were", name ? "it" : "them",
              filler->base ? ", nor does the base model have it" : "");
    return error_hint(filler->error, "Give --base the model that training started from, with its weights.");
}

static const char *find_lost(const struct catalog *catalog)
{
    vector_each (tensor, &catalog->tensors)
        if (!(*tensor)->values)
            return (*tensor)->name;
    return NULL;
}

bool transform_fill(struct catalog *catalog, const struct base_model *base, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct filler filler = { .catalog = catalog, .base = base->catalog, .scratch = &scratch, .error = error };
    if (!catalog->may_omit_frozen)
        return true;
    if (!index_modules(&filler))
        return false;
    const char *emptied = find_emptied_module(&filler), *lost = find_lost(catalog);
    if (!catalog->omits_frozen && !emptied && !lost)
        return true;
    if (!filler.base)
        return needs_base(&filler, lost ? lost : emptied);
    if (!(filler.loaded = base_live_names(base, &scratch, error)) ||
        !add_omitted(&filler, catalog->omits_frozen || emptied) || !index_modules(&filler))
        return false;
    lost = find_lost(catalog);
    lost = lost ? lost : find_emptied_module(&filler);
    return !lost || needs_base(&filler, lost);
}
