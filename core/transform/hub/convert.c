#include "transform/hub/convert.h"

#include "base/text.h"
#include "transform/hub/steps.h"

#include <string.h>

/* The live tensors that one conversion turns into saved ones. */
struct bundle {
    const struct rule *rule;
    struct rule_match found;
    const struct tensor **members; /* one for each of the rule's patterns */
};

struct converter {
    struct catalog *catalog;
    struct architecture architecture;
    struct arena *scratch;
    struct error *error;
    struct rules rules;
    text_list live, reloaded; /* each tensor's name, and what loading makes of that */
    struct map bundles;       /* by the first name that each gives */
};

static const struct rule *find_conversion(struct converter *converter, const char *name,
                                          struct rule_match *found)
{
    for (size_t i = converter->rules.list.count; i-- > 0;) {
        const struct rule *rule = &converter->rules.list.items[i];
        if (rule->is_used && rule->row->kind == RULE_CONVERT &&
            rule_search(&converter->rules, rule, SAVING, name, found))
            return rule;
    }
    return NULL;
}

static bool is_same_place(const struct converter *converter, const char *name, const char *other)
{
    return text_equals(name, other) ||
           text_equals(architecture_without_base_prefix(&converter->architecture, name), other) ||
           text_equals(architecture_without_base_prefix(&converter->architecture, other), name);
}

/* Counts the live tensors that `rules` would load from files with these names. */
static bool count_loaded(struct converter *converter, struct rules *rules, const text_list *names,
                         size_t *count)
{
    text_list loaded;
    struct map places = { 0 };
    if (!rules_load(rules, names, &loaded))
        return false;
    vector_each (name, &loaded)
        if (!map_put(&places, converter->scratch,
                     architecture_without_base_prefix(&converter->architecture, *name), *name,
                     converter->error))
            return false;
    *count = 0;
    vector_each (name, &converter->live)
        *count += map_get(&places, architecture_without_base_prefix(&converter->architecture, *name)) != NULL;
    return true;
}

/* The config may be older than the trainer. Takes a later release's rules if they load more of the base. */
static bool match_base(struct converter *converter, const text_list *base_names, size_t *most)
{
    const struct part whole = converter->architecture.parts.items[0];
    if (!count_loaded(converter, &converter->rules, base_names, most))
        return false;
    for (unsigned release = converter->architecture.release + 1; release < table_release_count(); release++) {
        struct architecture later;
        struct rules rules;
        size_t count;
        if (!architecture_build(&later, table_find_class(whole.class->name, release), whole.config, release,
                                converter->scratch, converter->error) ||
            !rules_collect(&rules, &later, converter->rules.matcher) ||
            !count_loaded(converter, &rules, base_names, &count))
            return false;
        if (count > *most) {
            converter->architecture = later;
            converter->rules = rules;
            *most = count;
        }
    }
    return true;
}

/* A base that most of the tensors could not have come from is another model, and decides nothing. */
static bool choose_rules(struct converter *converter, const struct catalog *base, bool *follows_base)
{
    text_list base_names = { 0 };
    size_t loaded = 0;
    if (base && !(catalog_list_names(base, &base_names, converter->scratch, converter->error) &&
                  match_base(converter, &base_names, &loaded)))
        return false;
    *follows_base = loaded * 2 > converter->live.count;
    return rules_load(&converter->rules, &converter->live, &converter->reloaded) &&
           rules_choose(&converter->rules, *follows_base ? &base_names : NULL);
}

/* An older transformers trained under the Hub's names, which loading changes. Patterns also match names that
 * they were not meant for, in both directions, so the two kinds are weighed. */
static bool check_need(struct converter *converter, bool *is_needed)
{
    text_list saved = { 0 };
    if (!catalog_list_names(converter->catalog, &saved, converter->scratch, converter->error) ||
        !rules_save(&converter->rules, &saved))
        return false;
    const struct architecture *architecture = &converter->architecture;
    size_t live_names = 0, hub_names = 0, moved_names = 0;
    for (size_t i = 0; i < saved.count; i++) {
        const char *name = converter->live.items[i], *reloaded = converter->reloaded.items[i];
        struct rule_match found;
        if (!text_equals(reloaded, name) && architecture_holds(architecture, reloaded)) {
            hub_names++;
        } else if (!text_equals(saved.items[i], name) || find_conversion(converter, name, &found)) {
            live_names++;
            /* Saving takes it out of the class's attributes, so it was in one that only the live model has.
             */
            moved_names +=
                architecture_holds(architecture, name) && !architecture_holds(architecture, saved.items[i]);
        }
    }
    *is_needed = live_names && (live_names >= hub_names || moved_names * 2 > live_names);
    return true;
}

static bool check_rules_known(const struct converter *converter)
{
    vector_each (part, &converter->architecture.parts)
        if (part->class && !part->class->holds)
            return error_set(converter->error, ERROR_UNSUPPORTED, "the table does not say what %s is made of",
                             part->class->name);
    vector_each (rule, &converter->rules.list)
        if (rule->is_used && rule->row->kind == RULE_UNKNOWN)
            return error_set(converter->error, ERROR_UNSUPPORTED,
                             "one of the rules for %s is of an unknown kind", rule->row->owner);
    return true;
}

/* Leaves `*bundle` NULL for a tensor that no conversion takes. */
static bool add_to_bundle(struct converter *converter, const struct tensor *tensor, struct bundle **bundle)
{
    struct rule_match found;
    const struct rule *rule = find_conversion(converter, tensor->name, &found);
    if (!rule)
        return true;
    const struct rule_way *way = &rule->ways[SAVING];
    const char *key = rule_replace(&converter->rules, &found, way->replacements.items[0]);
    if (!key)
        return false;
    if (!(*bundle = map_get(&converter->bundles, key))) {
        struct bundle fresh = {
            rule, found, arena_array(converter->scratch, way->patterns.count, sizeof tensor, converter->error)
        };
        if (!fresh.members ||
            !(*bundle = arena_copy(converter->scratch, &fresh, sizeof fresh, converter->error)) ||
            !map_put(&converter->bundles, converter->scratch, key, *bundle, converter->error))
            return false;
    }
    if ((*bundle)->rule != rule || (*bundle)->members[found.pattern])
        return error_set(converter->error, ERROR_UNSUPPORTED, "%s and %s would both become %s", tensor->name,
                         (*bundle)->found.name, key);
    (*bundle)->members[found.pattern] = tensor;
    return true;
}

/* Gives no pieces of the working copies unless every member has one. */
static bool run_steps(struct converter *converter, const struct bundle *bundle, bool of_working_copies,
                      piece_list *pieces)
{
    const struct rule_way *way = &bundle->rule->ways[SAVING];
    struct step_context context = { converter->architecture.parts.items[0].config, way->replacements.count,
                                    converter->catalog->arena, converter->error };
    bool is_mixed = false;
    for (size_t i = 0; i < way->patterns.count; i++) {
        const struct tensor *member = bundle->members[i];
        if (!member)
            return error_set(converter->error, ERROR_UNSUPPORTED,
                             "a tensor that it is to be joined with is missing");
        struct piece piece = { .values = of_working_copies ? member->working_copy : member->values };
        if (!piece.values) {
            pieces->count = 0;
            return true;
        }
        if (!vector_push(converter->scratch, pieces, piece, converter->error))
            return false;
        is_mixed |= piece.values->dtype != pieces->items[0].values->dtype;
    }
    /* A frozen member has no master. Widening it is exact. */
    vector_each (piece, pieces)
        if (is_mixed && !(piece->values = array_cast(piece->values, DTYPE_F32, context.arena, context.error)))
            return false;
    return steps_run(bundle->rule->row->steps, pieces, &context);
}

static const char *name_piece(struct converter *converter, const struct bundle *bundle,
                              const struct piece *piece)
{
    const char *target = bundle->rule->ways[SAVING].replacements.items[piece->target],
               *star = strchr(target, '*');
    if (star)
        target = arena_format(converter->scratch, converter->error, "%.*s%" PRIu64 "%s", (int)(star - target),
                              target, piece->number, star + 1);
    return target ? rule_replace(&converter->rules, &bundle->found, target) : NULL;
}

/* A tensor to be saved, under its name before the renames. */
struct output {
    struct tensor tensor;
    size_t source; /* the index of the live tensor that loading should lead back to */
};

typedef VECTOR(struct output) output_list;

static bool add_output(struct converter *converter, output_list *outputs, const struct tensor *tensor,
                       size_t source)
{
    if (outputs->count == MAX_TENSORS)
        return error_set(converter->error, ERROR_UNSUPPORTED, "it has more than %d tensors", MAX_TENSORS);
    return tensor->name &&
           vector_push(converter->scratch, outputs, ((struct output){ *tensor, source }), converter->error);
}

static bool add_pieces(struct converter *converter, const struct bundle *bundle, size_t source,
                       output_list *outputs)
{
    piece_list pieces = { 0 }, copies = { 0 };
    if (!run_steps(converter, bundle, false, &pieces) || !run_steps(converter, bundle, true, &copies))
        return error_prefix(converter->error, "%s", bundle->found.name);
    for (size_t i = 0; i < pieces.count; i++) {
        struct tensor tensor = *converter->catalog->tensors.items[source];
        tensor.name = name_piece(converter, bundle, &pieces.items[i]);
        tensor.values = pieces.items[i].values;
        tensor.working_copy = i < copies.count ? copies.items[i].values : NULL;
        tensor.tied_to = NULL;
        if (!add_output(converter, outputs, &tensor, source))
            return false;
    }
    return true;
}

static bool convert_values(struct converter *converter, output_list *outputs)
{
    struct tensor **tensors = converter->catalog->tensors.items;
    size_t count = converter->catalog->tensors.count;
    struct bundle **bundles = arena_array(converter->scratch, count, sizeof *bundles, converter->error);
    if (!bundles)
        return false;
    for (size_t i = 0; i < count; i++)
        if (!add_to_bundle(converter, tensors[i], &bundles[i]))
            return false;
    for (size_t i = 0; i < count; i++) {
        const struct bundle *bundle = bundles[i];
        bool leads_bundle = bundle && (bundle->members[0] == tensors[i] || !bundle->members[0]);
        if (leads_bundle ? !add_pieces(converter, bundle, i, outputs)
                         : !bundle && !add_output(converter, outputs, tensors[i], i))
            return false;
    }
    return true;
}

/* Some of transformers' rules do not undo each other, and then it cannot load what it saves. */
static bool check_way_back(struct converter *converter, const output_list *outputs, const text_list *saved)
{
    text_list loaded;
    if (!rules_load(&converter->rules, saved, &loaded))
        return false;
    for (size_t i = 0; i < outputs->count; i++) {
        size_t source = outputs->items[i].source;
        const char *live = converter->live.items[source];
        if (!text_equals(saved->items[i], live) && !is_same_place(converter, loaded.items[i], live))
            return error_set(converter->error, ERROR_UNSUPPORTED,
                             "transformers would save %s as %s, and then load that as %s", live,
                             saved->items[i], loaded.items[i]);
    }
    return true;
}

static bool replace_tensors(struct converter *converter, output_list *outputs, const text_list *saved)
{
    struct catalog *catalog = converter->catalog;
    struct map new_names = { 0 };
    catalog_clear(catalog);
    for (size_t i = 0; i < outputs->count; i++) {
        const struct output *output = &outputs->items[i];
        const struct tensor *tensor =
            catalog_add_like(catalog, saved->items[i], &output->tensor, converter->error);
        if (!tensor ||
            !map_put(&new_names, converter->scratch, output->tensor.name, tensor->name, converter->error))
            return false;
    }
    vector_each (tensor, &catalog->tensors)
        (*tensor)->tied_to = (*tensor)->tied_to ? map_get(&new_names, (*tensor)->tied_to) : NULL;
    return true;
}

static bool convert(struct converter *converter)
{
    output_list outputs = { 0 };
    text_list saved = { 0 };
    if (!convert_values(converter, &outputs))
        return false;
    vector_each (output, &outputs)
        if (!vector_push(converter->scratch, &saved, output->tensor.name, converter->error))
            return false;
    return rules_save(&converter->rules, &saved) && check_way_back(converter, &outputs, &saved) &&
           replace_tensors(converter, &outputs, &saved);
}

bool convert_to_saved(struct catalog *catalog, const struct identity *identity, const struct catalog *base,
                      struct matcher *matcher)
{
    struct converter converter = { .catalog = catalog,
                                   .architecture = identity->architecture,
                                   .scratch = matcher->arena,
                                   .error = matcher->error };
    bool follows_base, is_needed;
    if (!rules_collect(&converter.rules, &converter.architecture, matcher) ||
        !catalog_list_names(catalog, &converter.live, converter.scratch, converter.error) ||
        !choose_rules(&converter, base, &follows_base) || !check_need(&converter, &is_needed))
        return false;
    /* A base whose names load into these shows that the library's own class was trained after all. */
    if (identity->is_foreign && !follows_base)
        return !is_needed ||
               catalog_note(
                   catalog,
                   arena_format(catalog->arena, converter.error,
                                "%s is not one of transformers' own classes, so its names are as trained. "
                                "For those of the model that training started from, give --base.",
                                identity->stated_class),
                   converter.error);
    return check_rules_known(&converter) && (!is_needed || convert(&converter));
}
