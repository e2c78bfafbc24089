/* Lists the pairs of tensors that a model's class would tie. No value is read here. */
#pragma once

#include "transform/hub/identity.h"

struct tie_pair {
    struct tensor *copy, *original; /* one is NULL if the source left it out */
    const char *missing_name;       /* of that one */
    cJSON *config;                  /* the one whose tie_word_embeddings decides, or NULL */
    enum tie_default tie_default;
};

typedef VECTOR(struct tie_pair) tie_pair_list;

/* For a class outside the table, the names that most classes tie. */
bool tie_pairs_find(tie_pair_list *pairs, const struct catalog *catalog, cJSON *config, struct arena *arena,
                    struct error *error);
