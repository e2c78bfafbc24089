/* The regular expressions of the tables. What they allocate lives in an arena, but for their machine code. */
#pragma once

#include "base/arena.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

struct pattern {
    pcre2_code *code;
    size_t searches;
    struct pattern *earlier;
};

/* Set `arena` and `error` to start, and call matcher_destroy before the arena goes. */
struct matcher {
    struct arena *arena;
    struct error *error;
    bool has_failed; /* a search gave up, and `error` says why */
    pcre2_compile_context *context;
    pcre2_match_data *found;
    struct pattern *latest;
};

void matcher_destroy(const struct matcher *matcher);

struct match {
    size_t start, size;
    size_t group_start, group_size; /* of the first group */
};

struct pattern *matcher_compile(struct matcher *matcher, const char *text, bool is_anchored);
/* Whether the pattern occurs in `text`. Check `has_failed` before trusting that it does not. */
bool matcher_search(struct matcher *matcher, struct pattern *pattern, const char *text, struct match *match);
