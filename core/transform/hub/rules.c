#include "transform/hub/rules.h"

#include "base/text.h"

#include <string.h>

struct collector {
    struct rules *rules;
    const struct architecture *architecture;
    struct claim {
        const char *owner, *path;
    } * claims; /* one for each part */
};

static bool compile_way(struct matcher *matcher, struct rule *rule, enum direction direction)
{
    struct rule_way *way = &rule->ways[direction];
    text_list patterns = { 0 };
    if (!list_split(rule->row->ways[direction].patterns, ' ', &patterns, matcher->arena, matcher->error))
        return false;
    vector_each (pattern, &patterns) {
        struct pattern *compiled = matcher_compile(matcher, *pattern, false);
        if (!compiled || !vector_push(matcher->arena, &way->patterns, compiled, matcher->error))
            return false;
    }
    return list_split(rule->row->ways[direction].replacements, ' ', &way->replacements, matcher->arena,
                      matcher->error);
}

static bool add_rules(struct rules *rules, const struct rule_row *rows, size_t count, const struct rule *like)
{
    struct matcher *matcher = rules->matcher;
    for (size_t i = 0; rows && i < count; i++) {
        struct rule rule = *like;
        rule.row = &rows[i];
        if (!compile_way(matcher, &rule, LOADING) || !compile_way(matcher, &rule, SAVING) ||
            !vector_push(matcher->arena, &rules->list, rule, matcher->error))
            return false;
    }
    return true;
}

/* A part's rules apply with or without the attribute that holds the model under a head. */
static bool set_scopes(const struct collector *collector, const struct part *part, struct rule *rule)
{
    struct matcher *matcher = collector->rules->matcher;
    const char *base = architecture_class(collector->architecture)->base_prefix;
    const char *scope = text_after(part->path, base) ? text_after(part->path, base) : part->path;
    scope += *scope == '.';
    rule->scopes[0] =
        *part->path && *base ? arena_format(matcher->arena, matcher->error, "%s.%s", base, scope) : scope;
    rule->scopes[1] = scope;
    return rule->scopes[0] != NULL;
}

/* Rules that an enclosing part has taken cover this one too. */
static bool is_claimed(const struct collector *collector, size_t index, const char *owner)
{
    for (size_t i = 0; i < index; i++)
        if (text_equals(collector->claims[i].owner, owner) &&
            text_after(collector->architecture->parts.items[index].path, collector->claims[i].path))
            return true;
    return false;
}

static bool add_part_rules(struct collector *collector, size_t index)
{
    const struct part *part = &collector->architecture->parts.items[index];
    if (!part->class)
        return true;
    const char *owners[] = { part->class->name, part->model_type };
    for (size_t i = 0; i < COUNT_OF(owners) && !is_claimed(collector, index, owners[i]); i++) {
        size_t count;
        const struct rule_row *rows = table_find_rules(owners[i], collector->architecture->release, &count);
        if (!rows)
            continue;
        struct rule like = { 0 };
        collector->claims[index] = (struct claim){ owners[i], part->path };
        return set_scopes(collector, part, &like) && add_rules(collector->rules, rows, count, &like);
    }
    return true;
}

bool rules_collect(struct rules *rules, const struct architecture *architecture, struct matcher *matcher)
{
    *rules = (struct rules){ .matcher = matcher };
    size_t parts = architecture->parts.count, count;
    struct collector collector = { rules, architecture,
                                   arena_array(matcher->arena, parts, sizeof(struct claim), matcher->error) };
    if (!collector.claims)
        return false;
    for (size_t i = 0; i < parts; i++)
        if (!add_part_rules(&collector, i))
            return false;
    const struct rule_row *legacy = table_find_rules("legacy", architecture->release, &count);
    return add_rules(rules, legacy, count, &(struct rule){ .scopes = { "", "" }, .is_legacy = true });
}

bool rule_search(struct rules *rules, const struct rule *rule, enum direction direction, const char *name,
                 struct rule_match *found)
{
    const struct rule_way *way = &rule->ways[direction];
    const char *scoped = text_after(name, rule->scopes[0]);
    scoped = scoped ? scoped : text_after(name, rule->scopes[1]);
    bool is_found = false;
    for (size_t i = 0; scoped && i < way->patterns.count; i++) {
        struct match match;
        if (matcher_search(rules->matcher, way->patterns.items[i], scoped, &match) &&
            (!is_found || match.start < found->match.start)) {
            *found = (struct rule_match){ name, scoped, i, match };
            is_found = true;
        }
    }
    return is_found;
}

const char *rule_replace(struct rules *rules, const struct rule_match *found, const char *replacement)
{
    const struct match *match = &found->match;
    /* transformers replaces the first occurrence of the matched text, which may lie before the match. */
    const char *start =
        memmem(found->scoped, strlen(found->scoped), found->scoped + match->start, match->size);
    const char *group = strstr(replacement, "\\1");
    size_t head_size = group ? (size_t)(group - replacement) : strlen(replacement);
    return arena_format(rules->matcher->arena, rules->matcher->error, "%.*s%.*s%.*s%s%s",
                        (int)(start - found->name), found->name, (int)head_size, replacement,
                        group ? (int)match->group_size : 0, found->scoped + match->group_start,
                        group ? group + 2 : "", start + match->size);
}

static bool is_group_active(struct rules *rules, const struct rule *rule, enum direction direction,
                            const text_list *names)
{
    struct rule_match found;
    vector_each (name, names)
        if (rule_search(rules, rule, direction, *name, &found) && found.pattern == 0)
            return true;
    return false;
}

static bool rename_all(struct rules *rules, struct rule *rule, enum direction direction, text_list *names)
{
    bool is_group = rule->row->kind == RULE_GROUP;
    if (rule->row->kind == RULE_CONVERT || (is_group && !is_group_active(rules, rule, direction, names)))
        return true;
    vector_each (name, names) {
        struct rule_match found;
        if (!rule_search(rules, rule, direction, *name, &found))
            continue;
        rule->is_used = true;
        if (!(*name = rule_replace(rules, &found,
                                   rule->ways[direction].replacements.items[is_group ? found.pattern : 0])))
            return false;
    }
    return true;
}

static const char *convert_name(struct rules *rules, const char *name)
{
    struct rule_match found;
    vector_each (rule, &rules->list)
        if (rule->row->kind == RULE_CONVERT && rule_search(rules, rule, LOADING, name, &found)) {
            rule->is_used = true;
            return rule_replace(rules, &found, rule->ways[LOADING].replacements.items[0]);
        }
    return name;
}

bool rules_load(struct rules *rules, const text_list *names, text_list *live)
{
    struct matcher *matcher = rules->matcher;
    *live = (text_list){ 0 };
    vector_each (name, names)
        if (!vector_push(matcher->arena, live, *name, matcher->error))
            return false;
    vector_each (rule, &rules->list)
        if (!rename_all(rules, rule, LOADING, live))
            return false;
    vector_each (name, live)
        if (!(*name = convert_name(rules, *name)))
            return false;
    return !matcher->has_failed;
}

bool rules_choose(struct rules *rules, const text_list *loaded_from)
{
    text_list live;
    vector_each (rule, &rules->list)
        rule->is_used = !loaded_from && !rule->is_legacy && rule->row->kind != RULE_PREFIX;
    return !loaded_from || rules_load(rules, loaded_from, &live);
}

bool rules_save(struct rules *rules, text_list *names)
{
    for (size_t i = rules->list.count; i-- > 0;)
        if (rules->list.items[i].is_used && !rename_all(rules, &rules->list.items[i], SAVING, names))
            return false;
    return !rules->matcher->has_failed;
}
