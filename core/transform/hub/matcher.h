/* The regular expressions of the tables. All that they allocate lives in an arena. */
#pragma once

#include "base/arena.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

/* Set `arena` and `error` to start. */
struct matcher {
    struct arena *arena;
    struct error *error;
    bool has_failed; /* a search gave up, and `error` says why */
    pcre2_compile_context *context;
    pcre2_match_data *found;
};

struct match {
    size_t start, size;
    size_t group_start, group_size; /* of the first group */
};

const pcre2_code *matcher_compile(struct matcher *matcher, const char *pattern, bool is_anchored);
/* Whether the pattern occurs in `text`. Check `has_failed` before trusting that it does not. */
bool matcher_search(struct matcher *matcher, const pcre2_code *pattern, const char *text,
                    struct match *match);
