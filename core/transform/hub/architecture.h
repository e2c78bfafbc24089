/* A model as transformers would build it from a config: its class, and the models within it. */
#pragma once

#include "transform/hub/tables.h"

#include <cJSON.h>

struct part {
    const struct model_class *class; /* NULL if the config asks for one that the table lacks */
    const char *path;                /* empty, or ending in a dot */
    const char *model_type;
    cJSON *config; /* NULL if config.json leaves it to the defaults */
};

struct architecture {
    unsigned release;
    VECTOR(struct part) parts; /* the whole model first, and each part before those in it */
};

bool architecture_build(struct architecture *architecture, const struct model_class *class, cJSON *config,
                        unsigned release, struct arena *arena, struct error *error);

/* Whether the live model has a place for the name. This looks no deeper than the parts' own attributes. */
bool architecture_holds(const struct architecture *architecture, const char *name);
/* The loader adds or removes the attribute that holds the model under a head, whichever makes a name fit. */
const char *architecture_without_base_prefix(const struct architecture *architecture, const char *name);

static inline const struct model_class *architecture_class(const struct architecture *architecture)
{
    return architecture->parts.count ? architecture->parts.items[0].class : NULL;
}
