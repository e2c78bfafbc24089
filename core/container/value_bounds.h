/* A pickle can name one value many times, and a reader walks it each time. This bounds that work once, for
 * every reader. Cycles are legal, so a walk that recurses must still bound its own depth and steps. */
#pragma once

#include "container/value.h"

/* Fails if the values nest too deeply, or if their sharing makes them far larger than their pickle. */
bool value_bounds_check(struct value *root, size_t pickle_bytes, struct error *error);
bool value_bounds_too_deep(struct error *error);
