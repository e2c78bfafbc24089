/* The hidden folders that other exports to the same target have made beside it. */
#pragma once

#include "export/staging.h"

/* What follows the prefix in their names; numbers come after it. */
#define KIND_PARTIAL "partial-" /* of a lone export */
#define KIND_SHARES "shares-"   /* of a distributed one, whose output lies inside it: */
#define SHARED_OUTPUT "output"

/* Lists those that are ours to remove, without `staging`'s own. */
bool leftovers_list(const struct staging *staging, text_list *names, struct error *error);
/* Whoever is still writing there can no longer publish it. Passes over what it cannot remove. */
void leftovers_discard(const struct staging *staging, const char *name);
/* Discards all but those of `kept_kind`, which may be NULL, and those that hold a file of `sources`. Fails
 * if a lone export is seen to be running. */
bool leftovers_clear(const struct staging *staging, const char *kept_kind, const text_list *sources,
                     struct error *error);
