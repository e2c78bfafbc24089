/* Which checkpoints of a run --average means. */
#pragma once

#include "base/arena.h"

/* The tags that `spec` stands for: `last:N`, or names and steps between commas. */
bool average_list_tags(const char *source, const char *spec, text_list *tags, struct arena *arena,
                       struct error *error);
