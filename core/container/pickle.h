/* Reads Python's pickle, protocols 2 to 5, without importing or calling anything. */
#pragma once

#include "base/cursor.h"
#include "container/value.h"

/* Returns the value that stands for a persistent id. */
typedef struct value *pickle_resolver(void *context, const struct value *id, struct error *error);

/* Parses one pickle and leaves `in` after it. Bytes that run out are ERROR_INCOMPLETE. Without a
 * resolver, a persistent id stands for itself. */
const struct value *pickle_parse(struct cursor *in, pickle_resolver *resolve, void *context,
                                 struct arena *arena, struct error *error);
