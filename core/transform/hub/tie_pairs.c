#include "transform/hub/tie_pairs.h"

#include "base/text.h"

#include <stdlib.h>
#include <string.h>

static const char *const embeddings[] = { "*shared.weight",          "*embed_tokens.weight", "*wte.weight",
                                          "*word_embeddings.weight", "*embed_in.weight",     NULL };
static const char *const shared_embedding[] = { "*shared.weight", NULL };
static const char *const head_biases[] = { "*predictions.bias", "*lm_head.bias", NULL };

static const struct common_tie {
    const char *copy;
    const char *const *originals; /* the first that the model has */
    enum tie_default tie_default;
} common_ties[] = {
    { "*encoder.embed_tokens.weight", shared_embedding, TIES_ALWAYS },
    { "*decoder.embed_tokens.weight", shared_embedding, TIES_ALWAYS },
    { "*lm_head.weight", embeddings, TIES_OFF },
    { "*embed_out.weight", embeddings, TIES_OFF },
    { "*predictions.decoder.weight", embeddings, TIES_OFF },
    { "*predictions.decoder.bias", head_biases, TIES_OFF },
    { "*lm_head.decoder.weight", embeddings, TIES_OFF },
    { "*lm_head.decoder.bias", head_biases, TIES_OFF },
};

struct finder {
    tie_pair_list *pairs;
    const struct catalog *catalog;
    struct identity identity;
    struct matcher *matcher;
    struct arena *arena;
    struct error *error;
    text_list live;     /* the names that the class has a place for, as it spells them */
    struct map tensors; /* by those */
    bool is_respelled;  /* the catalog spells some otherwise */
};

static struct tensor *find_match(const struct catalog *catalog, const char *pattern)
{
    vector_each (tensor, &catalog->tensors)
        if (text_match((*tensor)->name, pattern, NULL))
            return *tensor;
    return NULL;
}

static bool add_common_pairs(struct finder *finder, cJSON *config)
{
    for (const struct common_tie *tie = common_ties; tie < common_ties + COUNT_OF(common_ties); tie++) {
        struct tie_pair pair = { .copy = find_match(finder->catalog, tie->copy),
                                 .config = config,
                                 .tie_default = tie->tie_default };
        for (const char *const *pattern = tie->originals; pair.copy && *pattern && !pair.original; pattern++)
            pair.original = find_match(finder->catalog, *pattern);
        if (pair.original && !vector_push(finder->arena, finder->pairs, pair, finder->error))
            return false;
    }
    return true;
}

static bool index_live_names(struct finder *finder)
{
    const char *prefix = finder->identity.prefix;
    text_list names = { 0 }, live;
    struct rules rules;
    vector_each (tensor, &finder->catalog->tensors)
        if (text_after((*tensor)->name, prefix) &&
            !vector_push(finder->arena, &names, text_after((*tensor)->name, prefix), finder->error))
            return false;
    if (!rules_collect(&rules, &finder->identity.architecture, finder->matcher) ||
        !identity_live_names(&finder->identity.architecture, &rules, &names, &live))
        return false;
    for (size_t i = 0; i < names.count; i++) {
        const struct tensor *tensor = catalog_find(finder->catalog, names.items[i] - strlen(prefix));
        finder->is_respelled |= !text_equals(live.items[i], names.items[i]);
        if (live.items[i] &&
            !(vector_push(finder->arena, &finder->live, live.items[i], finder->error) &&
              map_put(&finder->tensors, finder->arena, live.items[i], tensor, finder->error)))
            return false;
    }
    return true;
}

/* An adapter moves a module's weight a level down, so that it only seems to be missing. */
static bool is_wrapped(const struct finder *finder, const char *name)
{
    const char *leaf = strrchr(name, '.');
    size_t module_size = leaf ? (size_t)(leaf - name) + 1 : 0;
    vector_each (other, &finder->live)
        if (strncmp(*other, name, module_size) == 0 && strchr(*other + module_size, '.') &&
            text_ends_with(*other, leaf ? leaf : name))
            return true;
    return false;
}

static bool add_named_pair(struct finder *finder, const struct part *part, const char *const *names,
                           struct tie_pair pair)
{
    const char *copy = arena_format(finder->arena, finder->error, "%s%s", part->path, names[0]);
    const char *original = arena_format(finder->arena, finder->error, "%s%s", part->path, names[1]);
    if (!copy || !original)
        return false;
    pair.copy = map_get(&finder->tensors, copy);
    pair.original = map_get(&finder->tensors, original);
    if (!pair.copy || !pair.original) {
        const char *missing = pair.copy ? original : copy;
        /* Where the config picks the ties, it also picks which of the names exist. */
        if (pair.copy == pair.original || finder->is_respelled || part->class->has_optional_ties ||
            is_wrapped(finder, missing))
            return true;
        if (!(pair.missing_name =
                  arena_format(finder->arena, finder->error, "%s%s", finder->identity.prefix, missing)))
            return false;
    }
    return vector_push(finder->arena, finder->pairs, pair, finder->error);
}

static int compare_names(const void *name, const void *other)
{
    return strcmp(*(const char *const *)name, *(const char *const *)other);
}

static bool list_matches(struct finder *finder, const struct part *part, const char *pattern,
                         text_list *names)
{
    struct pattern *compiled = matcher_compile(finder->matcher, pattern, true);
    if (!compiled)
        return false;
    vector_each (name, &finder->live) {
        const char *inner = text_after(*name, part->path);
        struct match match;
        if (inner && matcher_search(finder->matcher, compiled, inner, &match) &&
            !vector_push(finder->arena, names, *name, finder->error))
            return false;
    }
    if (names->count)
        qsort(names->items, names->count, sizeof *names->items, compare_names);
    return !finder->matcher->has_failed;
}

/* Whole modules are tied by pairing their sorted names, with the originals' repeated as needed. */
static bool add_matched_pairs(struct finder *finder, const struct part *part, const char *const *patterns,
                              struct tie_pair pair)
{
    text_list copies = { 0 }, originals = { 0 };
    if (!list_matches(finder, part, patterns[0], &copies) ||
        !list_matches(finder, part, patterns[1], &originals))
        return false;
    for (size_t i = 0; originals.count && copies.count % originals.count == 0 && i < copies.count; i++) {
        pair.copy = map_get(&finder->tensors, copies.items[i]);
        pair.original = map_get(&finder->tensors, originals.items[i % originals.count]);
        if (pair.copy != pair.original && !vector_push(finder->arena, finder->pairs, pair, finder->error))
            return false;
    }
    return true;
}

static bool is_plain_name(const char *pattern)
{
    return !strpbrk(pattern, "\\^(") &&
           (text_ends_with(pattern, "weight") || text_ends_with(pattern, "bias"));
}

static bool add_class_pairs(struct finder *finder, const struct part *part)
{
    text_list sides = { 0 };
    if (!part->class || !part->class->ties)
        return true;
    if (!list_split(part->class->ties, ' ', &sides, finder->arena, finder->error))
        return false;
    struct tie_pair like = { .config = part->config, .tie_default = part->class->tie_default };
    for (size_t i = 0; i + 1 < sides.count; i += 2) {
        const char *const *tie = sides.items + i;
        if (!(is_plain_name(tie[0]) && is_plain_name(tie[1]) ? add_named_pair(finder, part, tie, like)
                                                             : add_matched_pairs(finder, part, tie, like)))
            return false;
    }
    return true;
}

/* Where two ties name one copy, transformers makes only the later. */
static bool keep_last_pairs(struct finder *finder)
{
    tie_pair_list *pairs = finder->pairs;
    struct map last = { 0 };
    vector_each (pair, pairs)
        if (pair->copy && !map_put(&last, finder->arena, pair->copy->name, pair, finder->error))
            return false;
    size_t kept = 0;
    vector_each (pair, pairs)
        if (!pair->copy || map_get(&last, pair->copy->name) == pair)
            pairs->items[kept++] = *pair;
    pairs->count = kept;
    return true;
}

bool tie_pairs_find(tie_pair_list *pairs, const struct catalog *catalog, cJSON *config, struct arena *arena,
                    struct error *error)
{
    CLEANUP(matcher_destroy) struct matcher matcher = { .arena = arena, .error = error };
    struct finder finder = {
        .pairs = pairs, .catalog = catalog, .matcher = &matcher, .arena = arena, .error = error
    };
    if (!identity_find(&finder.identity, catalog, config, NULL, &matcher))
        return false;
    const struct model_class *class = architecture_class(&finder.identity.architecture);
    if (!class || !class->holds || finder.identity.is_foreign)
        return add_common_pairs(&finder, config);
    if (!index_live_names(&finder))
        return false;
    vector_each (part, &finder.identity.architecture.parts)
        if (!add_class_pairs(&finder, part))
            return false;
    return keep_last_pairs(&finder);
}
