/* The grammar of PEFT's names: MODULE.MARKER.ADAPTER.LEAF in a live model, and MODULE.MARKER.LEAF in a file.
 */
#pragma once

#include "base/arena.h"

#define PEFT_PREFIX "base_model.model."
#define PEFT_DEFAULT_NAME "default"

enum peft_role {
    PEFT_PLAIN,        /* has no marker; all of it is the leaf */
    PEFT_BASE_LAYER,   /* the layer that an adapter wraps */
    PEFT_ORIGINAL,     /* a module that a trained copy stands in for */
    PEFT_TRAINED_COPY, /* that copy: modules_to_save */
    PEFT_DOWN,
    PEFT_UP,
    PEFT_EMBEDDING_DOWN,
    PEFT_EMBEDDING_UP,
    PEFT_MAGNITUDES,
    PEFT_FOREIGN, /* of another method, or of another library's LoRA */
};

struct peft_name {
    enum peft_role role;
    const char *module;  /* with its final dot */
    const char *adapter; /* or NULL */
    const char *leaf;    /* may be empty */
};

bool peft_name_parse(const char *name, struct peft_name *parts, struct arena *arena, struct error *error);
/* Joins the parts that are there. Not for a foreign name. */
const char *peft_name_join(const struct peft_name *parts, struct arena *arena, struct error *error);
/* The name, in a model without PEFT, of the tensor that this one is, replaces or updates. */
const char *peft_name_target(const struct peft_name *parts, struct arena *arena, struct error *error);
/* Where `.component` is a whole part of `name`, or NULL. */
const char *peft_name_find(const char *name, const char *component);

static inline bool peft_role_is_lora(enum peft_role role)
{
    return role >= PEFT_DOWN && role <= PEFT_MAGNITUDES;
}
