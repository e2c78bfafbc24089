/* The rules by which transformers changes one model's names, as it loads them and as it saves them. */
#pragma once

#include "transform/hub/architecture.h"
#include "transform/hub/matcher.h"

struct rule {
    const struct rule_row *row;
    const char *scopes[2]; /* it sees what follows the first of these that a name starts with */
    struct rule_way {
        VECTOR(struct pattern *) patterns;
        text_list replacements;
    } ways[DIRECTION_COUNT];
    bool is_legacy; /* for files older than any class's own rules */
    bool is_used;   /* set by loading, if it matches; saving applies only these */
};

struct rules {
    struct matcher *matcher;
    VECTOR(struct rule) list; /* in the order of loading */
};

/* Where a rule matches a name. */
struct rule_match {
    const char *name, *scoped;
    size_t pattern;
    struct match match;
};

bool rules_collect(struct rules *rules, const struct architecture *architecture, struct matcher *matcher);

/* Marks as used what saving undoes for a model that was loaded from files with these names, or, for NULL,
 * built from its config. */
bool rules_choose(struct rules *rules, const text_list *loaded_from);

/* Gives in `live` the name that each would be loaded into. Where several make one, each gives that one. */
bool rules_load(struct rules *rules, const text_list *names, text_list *live);
/* Undoes the renames in place. The conversions come first, and are the caller's. */
bool rules_save(struct rules *rules, text_list *names);

bool rule_search(struct rules *rules, const struct rule *rule, enum direction direction, const char *name,
                 struct rule_match *found);
const char *rule_replace(struct rules *rules, const struct rule_match *found, const char *replacement);
