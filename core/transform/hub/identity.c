/* Tries each class of the config's model type under each prefix, and counts the names that it has a place
 * for.
 */
#include "transform/hub/identity.h"

#include "base/text.h"
#include "container/json.h"

#include <ctype.h>
#include <string.h>

enum { MOST_SAMPLES = 4096, MOST_CANDIDATES = 64, DEEPEST_WRAPPER = 4 };

/* Stands for all the names that differ from its own only in their numbers. */
struct sample {
    const char *name;
    size_t tensors;
    bool is_trained;
};

/* Compared in this order. */
enum merit { MERIT_FITTING, MERIT_STATED, MERIT_RELEASE, MERIT_COMPACT, MERIT_COUNT };

/* A prefix, and the best reading so far of the names under it. */
struct candidate {
    const char *prefix;
    struct architecture architecture;
    bool *fits; /* for each sample */
    int64_t merits[MERIT_COUNT];
};

struct search {
    struct identity *identity;
    cJSON *config;
    struct matcher *matcher;
    struct arena *arena;
    struct error *error;
    VECTOR(struct sample *) samples;
    VECTOR(struct candidate) candidates; /* the empty prefix first */
};

static const char *without_numbers(struct search *search, const char *name)
{
    char *text = arena_string(search->arena, name, strlen(name), search->error), *end = text;
    for (; text && *name; name++)
        if (!isdigit((unsigned char)*name))
            *end++ = *name;
    if (text)
        *end = '\0';
    return text;
}

static bool take_samples(struct search *search, const struct catalog *catalog)
{
    struct map by_shape = { 0 };
    vector_each (tensor, &catalog->tensors) {
        const char *key = without_numbers(search, (*tensor)->name);
        if (!key)
            return false;
        struct sample *sample = map_get(&by_shape, key);
        if (!sample && search->samples.count == MOST_SAMPLES)
            continue;
        if (!sample && !((sample = arena_new(search->arena, struct sample, search->error)) &&
                         map_put(&by_shape, search->arena, key, sample, search->error) &&
                         vector_push(search->arena, &search->samples, sample, search->error)))
            return false;
        sample->name = sample->name ? sample->name : (*tensor)->name;
        sample->tensors++;
        sample->is_trained |= (*tensor)->group != NO_GROUP || (*tensor)->is_own_parameter;
    }
    return true;
}

/* The size of the first `depth` parts of a name with their dots, or 0 if it has fewer or one is a number. */
static size_t wrapper_size(const char *name, unsigned depth)
{
    const char *rest = name;
    for (; depth; depth--) {
        const char *dot = strchr(rest, '.');
        if (!dot || isdigit((unsigned char)*rest))
            return 0;
        rest = dot + 1;
    }
    return (size_t)(rest - name);
}

static bool list_candidates(struct search *search)
{
    struct map seen = { 0 };
    for (unsigned depth = 0; depth <= DEEPEST_WRAPPER; depth++)
        vector_each (sample, &search->samples) {
            size_t size = wrapper_size((*sample)->name, depth);
            if (search->candidates.count == MOST_CANDIDATES || map_get_prefix(&seen, (*sample)->name, size))
                continue;
            struct candidate candidate = { .prefix = arena_string(search->arena, (*sample)->name, size,
                                                                  search->error) };
            if (!candidate.prefix ||
                !map_put(&seen, search->arena, candidate.prefix, candidate.prefix, search->error) ||
                !vector_push(search->arena, &search->candidates, candidate, search->error))
                return false;
        }
    return true;
}

static const char *find_place(const struct architecture *architecture, const char *name, const char *loaded)
{
    if (architecture_holds(architecture, name))
        return name;
    if (text_equals(loaded, name))
        return NULL;
    loaded = architecture_holds(architecture, loaded)
                 ? loaded
                 : architecture_without_base_prefix(architecture, loaded);
    return architecture_holds(architecture, loaded) ? loaded : NULL;
}

bool identity_live_names(const struct architecture *architecture, struct rules *rules, const text_list *names,
                         text_list *live)
{
    if (!rules_load(rules, names, live))
        return false;
    for (size_t i = 0; i < names->count; i++)
        live->items[i] = find_place(architecture, names->items[i], live->items[i]);
    return true;
}

static bool is_better(const struct candidate *candidate, const struct candidate *other)
{
    for (enum merit merit = 0; merit < MERIT_COUNT; merit++)
        if (candidate->merits[merit] != other->merits[merit])
            return candidate->merits[merit] > other->merits[merit];
    return false;
}

static bool names_under(struct search *search, const char *prefix, text_list *names)
{
    vector_each (sample, &search->samples) {
        const char *name = text_after((*sample)->name, prefix);
        if (name && !vector_push(search->arena, names, name, search->error))
            return false;
    }
    return true;
}

/* `live` has an entry for each sample under the prefix. */
static bool count_fits(struct search *search, struct candidate *reading, const text_list *live)
{
    if (!(reading->fits = arena_array(search->arena, search->samples.count, sizeof(bool), search->error)))
        return false;
    for (size_t i = 0, under = 0; i < search->samples.count && under < live->count; i++) {
        const struct sample *sample = search->samples.items[i];
        reading->fits[i] = text_after(sample->name, reading->prefix) && live->items[under++];
        reading->merits[MERIT_FITTING] += reading->fits[i] ? (int64_t)sample->tensors : 0;
    }
    return true;
}

static int64_t count_attributes(const struct model_class *class)
{
    int64_t count = 0;
    for (const char *at = class->holds; at; at = strchr(at + 1, ' '))
        count++;
    return count;
}

/* The trainer's release is no older than the config's, so it can load what this one would save. */
static unsigned stated_release(const cJSON *config)
{
    const char *version = json_text(config, "transformers_version");
    unsigned release = table_release_count() - 1;
    while (release && !(version && strverscmp(version, table_release_name(release)) >= 0))
        release--;
    return release;
}

static bool try_class(struct search *search, const struct model_class *class, unsigned release,
                      size_t candidates)
{
    struct architecture architecture;
    struct rules rules;
    if (!architecture_build(&architecture, class, search->config, release, search->arena, search->error) ||
        !rules_collect(&rules, &architecture, search->matcher))
        return false;
    for (size_t i = 0; i < candidates; i++) {
        struct candidate *best = &search->candidates.items[i],
                         reading = { best->prefix, architecture, NULL, { 0 } };
        text_list names = { 0 }, live;
        reading.merits[MERIT_STATED] = text_equals(class->name, search->identity->stated_class);
        reading.merits[MERIT_COMPACT] = -count_attributes(class);
        reading.merits[MERIT_RELEASE] = release == stated_release(search->config);
        if (!names_under(search, best->prefix, &names) ||
            !identity_live_names(&architecture, &rules, &names, &live) ||
            !count_fits(search, &reading, &live))
            return false;
        if (reading.merits[MERIT_FITTING] && is_better(&reading, best))
            *best = reading;
    }
    return true;
}

/* How many tensors lie under `prefix` and not under `except`, which may be NULL. With `fits`, only those. */
static int64_t count_tensors(const struct search *search, const char *prefix, const char *except,
                             const bool *fits)
{
    int64_t count = 0;
    for (size_t i = 0; i < search->samples.count; i++) {
        const struct sample *sample = search->samples.items[i];
        if (text_after(sample->name, prefix) && !(except && text_after(sample->name, except)) &&
            (!fits || fits[i]))
            count += (int64_t)sample->tensors;
    }
    return count;
}

/* The common case, in which nothing else need be tried: the config's class, and no wrapper. */
static bool try_stated_class(struct search *search, bool *is_known)
{
    for (unsigned release = 0; release < table_release_count(); release++) {
        const struct model_class *class = table_find_class(search->identity->stated_class, release);
        *is_known |= class != NULL;
        if (class && !try_class(search, class, release, 1))
            return false;
    }
    return true;
}

static bool try_model_type(struct search *search, bool *is_known)
{
    for (unsigned release = 0; release < table_release_count(); release++) {
        const struct model_class *stated = table_find_class(search->identity->stated_class, release),
                                 *class = NULL;
        const char *model_type = stated ? stated->model_type : json_text(search->config, "model_type");
        while ((class = table_next_class(class, model_type, release))) {
            *is_known = true;
            if (class->holds && !try_class(search, class, release, search->candidates.count))
                return false;
        }
    }
    return true;
}

static bool try_base(struct search *search, const struct catalog *base)
{
    vector_each (best, &search->candidates) {
        struct candidate reading = { .prefix = best->prefix };
        text_list names = { 0 };
        if (!names_under(search, best->prefix, &names))
            return false;
        vector_each (name, &names)
            *name = catalog_find(base, *name) ? *name : NULL;
        if (!count_fits(search, &reading, &names))
            return false;
        if (reading.merits[MERIT_FITTING] > best->merits[MERIT_FITTING])
            *best = reading;
    }
    return true;
}

/* A few stray names fit some class by chance. */
static bool is_substantial(int64_t count, int64_t whole)
{
    return count * 4 > whole;
}

static bool is_trained(const struct search *search, const struct candidate *candidate)
{
    for (size_t i = 0; i < search->samples.count; i++)
        if (candidate->fits[i] && search->samples.items[i]->is_trained)
            return true;
    return false;
}

/* Of several models: the one with no wrapper, TRL's policy, or the one that an optimizer trained. */
static int precedence(const struct search *search, const struct candidate *candidate)
{
    if (!*candidate->prefix)
        return 3;
    return text_ends_with(candidate->prefix, "policy.") ? 2 : is_trained(search, candidate);
}

/* The best reading of what lies outside the models found so far. */
static struct candidate *find_next_model(struct search *search, const struct candidate *first,
                                         const text_list *found)
{
    struct candidate *next = NULL;
    vector_each (candidate, &search->candidates) {
        bool is_apart = candidate->fits != NULL;
        vector_each (prefix, found)
            is_apart =
                is_apart && is_substantial(count_tensors(search, candidate->prefix, *prefix, candidate->fits),
                                           first->merits[MERIT_FITTING]);
        if (is_apart && (!next || is_better(candidate, next)))
            next = candidate;
    }
    return next;
}

static bool choose_model(struct search *search, const struct candidate **chosen)
{
    struct identity *identity = search->identity;
    text_list found = { 0 };
    const struct candidate *first = find_next_model(search, NULL, &found);
    for (const struct candidate *next = first; next; next = find_next_model(search, first, &found)) {
        int lead = *chosen ? precedence(search, next) - precedence(search, *chosen) : 1;
        identity->is_ambiguous = lead == 0 || (lead < 0 && identity->is_ambiguous);
        *chosen = lead > 0 ? next : *chosen;
        if (!vector_push(search->arena, &found, next->prefix, search->error))
            return false;
    }
    vector_each (prefix, &found)
        if (*chosen && *prefix != (*chosen)->prefix &&
            !vector_push(search->arena, &identity->other_models, *prefix, search->error))
            return false;
    return true;
}

static bool has_remote_model(const cJSON *config)
{
    const cJSON *entry;
    cJSON_ArrayForEach (entry, json_get(config, "auto_map"))
        if (text_after(entry->string, "AutoModel"))
            return true;
    return false;
}

static const char *find_stated_class(const cJSON *config)
{
    const char *name = cJSON_GetStringValue(cJSON_GetArrayItem(json_get(config, "architectures"), 0));
    return text_after(name, "FSDP") ? text_after(name, "FSDP") : name;
}

static bool try_all(struct search *search, const struct catalog *base)
{
    struct identity *identity = search->identity;
    bool knows_class = false, knows_type = false;
    if (!try_stated_class(search, &knows_class))
        return false;
    bool is_settled =
        search->candidates.items[0].merits[MERIT_FITTING] == count_tensors(search, "", NULL, NULL);
    if (!is_settled && !try_model_type(search, &knows_type))
        return false;
    identity->is_foreign =
        has_remote_model(search->config) || !(identity->stated_class ? knows_class : knows_type);
    return !identity->is_foreign || !base || try_base(search, base);
}

bool identity_find(struct identity *identity, const struct catalog *catalog, cJSON *config,
                   const struct catalog *base, struct matcher *matcher)
{
    struct search search = { .identity = identity,
                             .config = config,
                             .matcher = matcher,
                             .arena = matcher->arena,
                             .error = matcher->error };
    const struct candidate *chosen = NULL;
    *identity = (struct identity){ .stated_class = find_stated_class(config), .prefix = "" };
    if (!take_samples(&search, catalog) || !list_candidates(&search) ||
        (search.candidates.count && !(try_all(&search, base) && choose_model(&search, &chosen))))
        return false;
    identity->stated_class =
        identity->stated_class ? identity->stated_class : json_text(config, "model_type");
    if (chosen &&
        is_substantial(chosen->merits[MERIT_FITTING], count_tensors(&search, chosen->prefix, NULL, NULL))) {
        identity->architecture = chosen->architecture;
        identity->prefix = chosen->prefix;
    } else {
        identity->is_misfit = !identity->is_foreign;
        identity->is_ambiguous = false;
    }
    return true;
}
