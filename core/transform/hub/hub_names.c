/* Takes a catalog to what save_pretrained would have written, and says where it may not load. */
#include "transform/transform.h"

#include "base/text.h"
#include "container/json.h"
#include "transform/hub/convert.h"

#include <string.h>

struct namer {
    struct catalog *catalog;
    struct identity identity;
    struct matcher *matcher;
    struct error *error;
};

static bool refuse_misfit(const struct namer *namer)
{
    error_set(namer->error, ERROR_UNSUPPORTED,
              "%s has no place for names such as %s, and would get random weights",
              namer->identity.stated_class, namer->catalog->tensors.items[0]->name);
    return error_hint(namer->error,
                      "If they have a wrapper, give --strip-prefix. If the config is another model's, "
                      "give --config. To keep them as they are, give --names trained.");
}

static bool refuse_ambiguity(const struct namer *namer)
{
    char others[256] = "";
    vector_each (prefix, &namer->identity.other_models)
        text_append_item(others, sizeof others, *prefix);
    error_set(namer->error, ERROR_UNSUPPORTED, "holds a %s under each of %s, %s",
              namer->identity.stated_class, namer->identity.prefix, others);
    return error_hint(namer->error, "Choose one with --strip-prefix, or keep all with --names trained.");
}

static bool leave_out(struct namer *namer, const char *prefix)
{
    struct catalog *catalog = namer->catalog;
    vector_each (tensor, &catalog->tensors)
        if (text_after((*tensor)->name, prefix) && !text_after((*tensor)->name, namer->identity.prefix))
            (*tensor)->name = NULL;
    return catalog_note(catalog,
                        arena_format(catalog->arena, namer->error,
                                     "The model under %s is served, and not the one under %s; --strip-prefix "
                                     "chooses another.",
                                     namer->identity.prefix, prefix),
                        namer->error);
}

static bool remove_wrapper(struct namer *namer)
{
    const struct identity *identity = &namer->identity;
    if (identity->is_ambiguous)
        return refuse_ambiguity(namer);
    if (!*identity->prefix)
        return true;
    vector_each (prefix, &identity->other_models)
        if (!leave_out(namer, *prefix))
            return false;
    return transform_strip_prefix(namer->catalog, identity->prefix, namer->error);
}

static bool note_strays(struct namer *namer, const text_list *names, const text_list *live)
{
    const char *first = NULL;
    size_t count = 0;
    for (size_t i = names->count; i-- > 0;)
        if (!live->items[i]) {
            first = names->items[i];
            count++;
        }
    return !count ||
           catalog_note(namer->catalog,
                        arena_format(namer->catalog->arena, namer->error,
                                     "%s may have no place for %zu of the tensors, such as %s; transformers "
                                     "passes over those.",
                                     architecture_class(&namer->identity.architecture)->name, count, first),
                        namer->error);
}

/* Under the Hub's names a tied head is left out, so that its absence shows nothing. */
static bool is_respelled(const text_list *names, const text_list *live)
{
    for (size_t i = 0; i < names->count; i++)
        if (live->items[i] && live->items[i] != names->items[i])
            return true;
    return false;
}

static bool has_attribute(const text_list *live, const char *attribute)
{
    vector_each (name, live)
        if (text_after(text_after(*name, attribute), "."))
            return true;
    return false;
}

/* Of a class's attributes, only the head is there whatever the config. */
static bool note_other_head(struct namer *namer, const text_list *live, const cJSON *config)
{
    static const char head[] = "lm_head";
    struct catalog *catalog = namer->catalog;
    const struct model_class *class = architecture_class(&namer->identity.architecture);
    const char *stated = namer->identity.stated_class;
    if (json_get(config, "architectures") && !text_equals(class->name, stated))
        return catalog_note(
            catalog,
            arena_format(catalog->arena, namer->error,
                         "The config names %s, but the tensors fit %s better. Load the folder with "
                         "the class that was trained, or the head gets random weights.",
                         stated, class->name),
            namer->error);
    return !list_has(class->holds, head, strlen(head)) || has_attribute(live, head) ||
           catalog_note(catalog,
                        arena_format(catalog->arena, namer->error,
                                     "There is no %s, so %s would give it random weights.", head,
                                     class->name),
                        namer->error);
}

static bool note_unknown_parts(struct namer *namer)
{
    struct catalog *catalog = namer->catalog;
    vector_each (part, &namer->identity.architecture.parts) {
        const char *format = !part->class ? "The table lacks %s, so its names are as trained."
                             : part->class->has_unknown_ties
                                 ? "The config decides what %s ties, so some copies "
                                   "that save_pretrained drops may be kept."
                                 : NULL;
        if (format &&
            !catalog_note(catalog, arena_format(catalog->arena, namer->error, format, part->model_type),
                          namer->error))
            return false;
    }
    return true;
}

static bool note_doubts(struct namer *namer, const cJSON *config)
{
    const struct architecture *architecture = &namer->identity.architecture;
    struct rules rules;
    text_list names = { 0 }, live;
    return rules_collect(&rules, architecture, namer->matcher) &&
           catalog_list_names(namer->catalog, &names, namer->matcher->arena, namer->error) &&
           identity_live_names(architecture, &rules, &names, &live) && note_strays(namer, &names, &live) &&
           (namer->catalog->has_hub_names || is_respelled(&names, &live) ||
            note_other_head(namer, &live, config)) &&
           note_unknown_parts(namer);
}

/* Without a config, nothing says which tied names a loader restores, and all are dropped. */
static bool drop_restored(struct namer *namer, bool has_config)
{
    const struct model_class *class = architecture_class(&namer->identity.architecture);
    const char *unsaved = class && !namer->identity.is_foreign ? class->unsaved : NULL;
    vector_each (each, &namer->catalog->tensors) {
        struct tensor *tensor = *each;
        if ((tensor->tied_to && (!has_config || tensor->is_restored_on_load)) ||
            list_has(unsaved, tensor->name, strlen(tensor->name)))
            tensor->name = NULL;
    }
    return catalog_reindex(namer->catalog, namer->error);
}

static bool convert_or_refuse(struct namer *namer, const struct catalog *base)
{
    if (convert_to_saved(namer->catalog, &namer->identity, base, namer->matcher))
        return true;
    error_prefix(namer->error, "cannot give %s the Hub's names",
                 architecture_class(&namer->identity.architecture)->name);
    return error_hint(namer->error,
                      "--names trained serves the model's own names, which transformers also loads.");
}

bool transform_hub_names(struct catalog *catalog, cJSON *config, const struct catalog *base,
                         struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    CLEANUP(matcher_destroy) struct matcher matcher = { .arena = &scratch, .error = error };
    struct namer namer = { .catalog = catalog, .matcher = &matcher, .error = error };
    if (!config || catalog->is_untranslated)
        return drop_restored(&namer, config != NULL);
    if (!identity_find(&namer.identity, catalog, config, base, &matcher))
        return false;
    if (namer.identity.is_misfit)
        return refuse_misfit(&namer);
    bool is_known = architecture_class(&namer.identity.architecture) != NULL;
    return remove_wrapper(&namer) &&
           (!is_known || namer.identity.is_foreign || note_doubts(&namer, config)) &&
           drop_restored(&namer, true) &&
           (!is_known || catalog->has_hub_names || convert_or_refuse(&namer, base));
}
