/* Matches what an adapter's checkpoint holds with the base model's tensors, whose names may differ. */
#pragma once

#include "transform/adapter/adapter.h"

/* A tensor of the model without PEFT that the checkpoint holds, replaces or updates. */
struct target {
    const char *name;           /* the live one, without the prefix */
    struct peft_name frozen;    /* where the live model keeps the base's tensor */
    const struct tensor *saved; /* the checkpoint's own values for it, or NULL */
    bool has_lora;
};

struct targets {
    const char *prefix;
    struct arena *arena;
    struct error *error;
    VECTOR(struct target *) all;
    struct map by_name;
};

/* The target of that name, which is added if it is new. */
struct target *targets_get(struct targets *targets, const char *name);
bool targets_collect(struct targets *targets, const struct catalog *catalog);

/* The base's tensors under the names that the targets use, with the tied ones that its files leave out. What
 * it renames is recorded in the adapter. */
struct catalog *targets_respell_base(const struct targets *targets, const struct base_model *base,
                                     array_reader *read, struct adapter *adapter);
