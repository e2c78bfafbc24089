/* A module's state_dict, as torch.save holds it: names, ties and the wrappers that training adds. */
#pragma once

#include "container/value.h"
#include "format/format.h"

/* Removes what torch.compile, activation checkpointing, FSDP and Lightning put into a name. */
const char *name_unwrap(const char *name, struct arena *arena, struct error *error);

struct state_dict {
    struct loader *loader;
    struct catalog *catalog;
    struct arena *scratch; /* holds the two maps */
    struct map origins;    /* from a tensor's name to its struct stored_tensor */
    struct map owners;     /* from a place in a storage to the first tensor seen there */
    bool ties_empty;       /* ZeRO-3's placeholders show ties although they hold nothing */
};

/* Adds one entry, unless it is a setting rather than a tensor. */
bool state_dict_add(struct state_dict *state, const char *name, const struct value *value);
/* Adds every entry, with `prefix` before each name. */
bool state_dict_add_all(struct state_dict *state, const char *prefix, const struct value *dict);
/* Ties `tensor` to an earlier one that was stored in the same place. */
bool state_dict_find_tie(struct state_dict *state, struct tensor *tensor, const struct stored_tensor *stored);
/* Records the module paths that a state_dict carries. */
bool state_dict_read_modules(struct catalog *catalog, const struct value *dict, struct error *error);
