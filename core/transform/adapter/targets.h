/* Matches what an adapter's checkpoint holds with the base model's tensors, whose names may differ. */
#pragma once

#include "transform/adapter/adapter.h"

/* A tensor of the model without PEFT that the checkpoint holds, replaces or updates. */
struct target {
    const char *name;           /* the live one, without the prefix */
    struct peft_name frozen;    /* where the live model keeps the base's tensor */
    const struct tensor *saved; /* the checkpoint's own values for it, or NULL */
    const struct tensor *down, *up;
    const char *hub_name;        /* or NULL */
    const struct tensor *source; /* in the base model, or NULL */
};

struct targets {
    const char *prefix;
    struct arena *arena;
    struct error *error;
    VECTOR(struct target *) all;
    struct map by_name, by_source;
    const char *parent; /* what a base that was published without its head lacks before each name */
};

/* The target of that name, which is added if it is new. */
struct target *targets_get(struct targets *targets, const char *name);
bool targets_collect(struct targets *targets, const struct catalog *catalog);
bool targets_match(struct targets *targets, const struct adapter_base *base);
