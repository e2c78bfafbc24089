#include "transform/base_names.h"

#include "transform/hub/identity.h"

static bool is_converted(struct rules *rules, const char *live)
{
    struct rule_match found;
    vector_each (rule, &rules->list)
        if (rule->is_used && rule->row->kind == RULE_CONVERT &&
            rule_search(rules, rule, SAVING, live, &found))
            return true;
    return false;
}

const struct live_name *base_live_names(const struct base_model *base, struct arena *arena,
                                        struct error *error)
{
    CLEANUP(matcher_destroy) struct matcher matcher = { .arena = arena, .error = error };
    struct identity identity = { 0 };
    struct rules rules = { 0 };
    text_list names = { 0 };
    struct live_name *found = arena_array(arena, base->catalog->tensors.count, sizeof *found, error);
    if (!found || !catalog_list_names(base->catalog, &names, arena, error) ||
        (base->config && !identity_find(&identity, base->catalog, base->config, NULL, &matcher)))
        return NULL;
    text_list live = names;
    if (architecture_class(&identity.architecture) && !identity.is_foreign &&
        !(rules_collect(&rules, &identity.architecture, &matcher) && rules_load(&rules, &names, &live)))
        return NULL;
    for (size_t i = 0; i < live.count; i++)
        found[i] = (struct live_name){ live.items[i], is_converted(&rules, live.items[i]) };
    return matcher.has_failed ? NULL : found;
}
