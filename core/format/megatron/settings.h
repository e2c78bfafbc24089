/* What a trainer recorded of a Megatron model, under the names of Megatron-LM's arguments. */
#pragma once

#include "container/json.h"
#include "container/value.h"
#include "format/format.h"

enum settings_source {
    SETTINGS_NONE,
    SETTINGS_ARGUMENTS, /* Megatron-LM's */
    SETTINGS_BRIDGE,    /* run_config.yaml */
    SETTINGS_VERL,      /* transformer_config.json, which describes the layers and nothing around them */
};

/* Zero-initialise to start. */
struct settings {
    enum settings_source source;
    const char *origin;
    cJSON *root;
    const cJSON *sections[4]; /* of `root`, searched in turn */
};

void settings_destroy(struct settings *settings);

bool settings_from_arguments(struct settings *settings, const struct value *arguments, const char *origin,
                             struct error *error);
/* Looks in and above the folder of shards. Finding nothing is no failure. */
bool settings_from_files(struct settings *settings, struct loader *loader, const struct folder *folder);
/* Whether another rank's arguments have the same value for `key`. */
bool settings_agree(const struct settings *settings, const struct value *arguments, const char *key);

/* NULL if it is absent or None. */
const cJSON *settings_get(const struct settings *settings, const char *key);
/* These two are as json_is_on and json_size. */
bool settings_is_on(const struct settings *settings, const char *key);
uint64_t settings_size(const struct settings *settings, const char *key, uint64_t otherwise);
/* Also the name of a function. */
const char *settings_text(const struct settings *settings, const char *key);

/* Fails for a way of storing weights that depends on the ranks and is not recorded. */
bool settings_check_layout(const struct settings *settings, struct error *error);

/* config.c. Gives the catalog its derived config, or marks it as untranslated. */
bool megatron_derive_config(const struct settings *settings, struct loader *loader);
