/* What transformers knows of each architecture. tools/architecture_table generates the rows.
 *
 * A list is words with one space between them. A row holds from its release on, until a later release has a
 * row of the same name. */
#pragma once

#include "base/arena.h"

enum tie_default { TIES_OFF, TIES_ON, TIES_ALWAYS };

struct model_class {
    unsigned release;
    const char *name, *model_type;
    const char *base_prefix; /* the attribute under which it holds the model without a head */
    const char *holds;       /* the first parts of its tensors' names; NULL if unknown */
    const char *parts;       /* the models in it, each as path:class:config key:role */
    const char *roles;       /* the Auto classes that build it for its model type */
    const char *ties;        /* pairs of patterns: the copy, then the original */
    enum tie_default tie_default;
    bool has_optional_ties; /* its config decides which of these names exist */
    bool has_unknown_ties;  /* and on more ties than these */
    const char *unsaved;    /* names that save_pretrained leaves out, since loading rebuilds them */
};

enum rule_kind {
    RULE_NONE,
    RULE_SAME_AS, /* the rules are those of the owner named in `steps` */
    RULE_RENAME,
    RULE_GROUP,  /* renames that apply only if the first of them matches some name */
    RULE_PREFIX, /* a rename that saving undoes only if loading did it */
    RULE_CONVERT,
    RULE_UNKNOWN,
};

enum direction { LOADING, SAVING, DIRECTION_COUNT };

struct rule_row {
    unsigned release;
    enum rule_kind kind;
    const char *owner; /* a class or a model type */
    struct {
        const char *patterns, *replacements;
    } ways[DIRECTION_COUNT];
    const char *steps; /* what saving does to the values, each as verb:argument:... */
};

/* The versions of transformers that the tables were generated from, oldest first. */
unsigned table_release_count(void);
const char *table_release_name(unsigned release);

const struct model_class *table_find_class(const char *name, unsigned release);
/* Gives the classes of a model type in turn. Start with `previous` NULL. */
const struct model_class *table_next_class(const struct model_class *previous, const char *model_type,
                                           unsigned release);
/* Returns the first of the owner's `count` rules, in the order of loading, or NULL. */
const struct rule_row *table_find_rules(const char *owner, unsigned release, size_t *count);

bool list_has(const char *list, const char *word, size_t size);
/* An empty `list` gives one empty word. */
bool list_split(const char *list, char separator, text_list *words, struct arena *arena, struct error *error);
