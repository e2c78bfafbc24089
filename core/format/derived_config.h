/* A config.json made from a trainer's own records, as a catalog carries it. Beside the Hub's settings it
 * holds facts for the later stages, which are never served. */
#pragma once

#include "catalog/catalog.h"

#include <cJSON.h>

enum derived_fact {
    FACT_ZERO_CENTRED_NORMS, /* true if a norm's scale is one more than its weight */
    FACT_PADDING_UNIT,       /* the trainer rounded the vocabulary up to a multiple of this */
    FACT_TRUE_VOCABULARY,    /* where the records give it */
    FACT_LACKS,              /* why the config cannot be served, though it decides the names */
    FACT_CAVEAT,             /* a note for the user, should it be served */
    FACT_BASE_MODEL,         /* a path or a Hub name */
    FACT_TOKENIZER,          /* likewise */
};

/* Start with derived_config_new. A setter that fails leaves its error for derived_config_store. */
struct derived_config {
    cJSON *json;
    bool has_failed;
    struct error *error;
};

struct derived_config derived_config_new(struct error *error);
void derived_config_destroy(struct derived_config *config);

/* These take `item`. */
void derived_config_set(struct derived_config *config, const char *key, cJSON *item);
void derived_config_set_fact(struct derived_config *config, enum derived_fact fact, cJSON *item);
/* Leaves the key out if `size` is 0. */
void derived_config_set_size(struct derived_config *config, const char *key, uint64_t size);
void derived_config_lacks(struct derived_config *config, const char *format, ...) PRINTF_LIKE(2);
/* Also sets what all the classes of transform/decoder.h share. */
void derived_config_set_class(struct derived_config *config, const char *model_type, const char *class_name);
/* `type` is default, linear or llama3. Writes the spellings of both transformers 4 and 5. */
void derived_config_set_rope(struct derived_config *config, double theta, const char *type, double factor);

bool derived_config_store(const struct derived_config *config, struct catalog *catalog, const char *origin);
/* Marks the catalog as untranslated, and tells the user. `reason` is NULL after a failed allocation. */
bool derived_config_give_up(struct catalog *catalog, const char *reason, struct error *error);

/* The caller owns the result, which is an empty object if the catalog has no derived config. */
cJSON *derived_config_parse(const struct catalog *catalog, struct error *error);
const cJSON *derived_config_fact(const cJSON *derived, enum derived_fact fact);
void derived_config_remove_facts(cJSON *derived);
