/* Finds the model, the optimizer and the step in whatever nest of dicts a training script saved. */
#pragma once

#include "container/value.h"
#include "format/format.h"

struct state_entry {
    const char *name; /* without training wrappers */
    const struct value *value;
};

struct found_model {
    const struct value *dict;
    VECTOR(struct state_entry) entries;
    char others[256]; /* the keys of the other models that it lies beside */
};

/* Picks by --key, or else by the keys' spelling; where that leaves a choice, fails and lists it. */
bool nested_find_model(struct loader *loader, const struct value *root, struct arena *scratch,
                       struct found_model *model);
/* Tells the user of the models that were passed over. */
bool nested_note_others(struct loader *loader, const struct found_model *model);

/* The first dict with `param_groups`, or NULL. */
const struct value *nested_find_optimizer(const struct value *root);
int64_t nested_find_step(const struct value *root);
