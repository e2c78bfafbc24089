/* Which of transformers' classes a catalog's names belong to, and what wrapper is around it. */
#pragma once

#include "catalog/catalog.h"
#include "transform/hub/rules.h"

struct identity {
    struct architecture architecture; /* without parts if no class of the config's model type fits */
    const char *stated_class;         /* as the config names it, or else its model type */
    bool is_foreign;                  /* the config's class is remote code, or none that the table has */
    bool is_misfit;                   /* the table has the config's class, and the names are not its */
    const char *prefix;               /* the wrapper: empty, or ending in a dot */
    text_list other_models;           /* the prefixes of further models beside that one */
    bool is_ambiguous;                /* nothing says that `prefix` is the one to serve, rather than those */
};

/* Where the table has no class for the config, the names of `base` show the wrapper. Both may be NULL. */
bool identity_find(struct identity *identity, const struct catalog *catalog, cJSON *config,
                   const struct catalog *base, struct matcher *matcher);

/* Gives for each name the live model's own: the same if it has a place for it, or else what loading makes
 * of it. That is NULL if it has a place for neither. */
bool identity_live_names(const struct architecture *architecture, struct rules *rules, const text_list *names,
                         text_list *live);
