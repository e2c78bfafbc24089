#include "transform/hub/matcher.h"

#include <string.h>

/* A pattern with `.*` in it takes the square of a name's length. */
enum { MOST_GROUPS = 8, MOST_TEXT_BYTES = 512 };

/* Translating a pattern to machine code costs about as much as this many searches without. */
enum { SEARCHES_BEFORE_JIT = 128 };

static void *allocate(size_t size, void *arena)
{
    struct error ignored;
    return arena_array(arena, size, 1, &ignored);
}

static void keep(void *memory, void *arena)
{
    (void)memory;
    (void)arena;
}

static bool start(struct matcher *matcher)
{
    pcre2_general_context *memory = pcre2_general_context_create(allocate, keep, matcher->arena);
    matcher->found = memory ? pcre2_match_data_create(MOST_GROUPS, memory) : NULL;
    matcher->context = matcher->found ? pcre2_compile_context_create(memory) : NULL;
    return matcher->context || error_no_memory(matcher->error);
}

void matcher_destroy(const struct matcher *matcher)
{
    for (const struct pattern *pattern = matcher->latest; pattern; pattern = pattern->earlier)
        pcre2_code_free(pattern->code);
}

struct pattern *matcher_compile(struct matcher *matcher, const char *text, bool is_anchored)
{
    struct pattern *pattern = arena_new(matcher->arena, struct pattern, matcher->error);
    if (!pattern || (!matcher->context && !start(matcher)))
        return NULL;
    int status;
    size_t offset;
    pattern->code = pcre2_compile((PCRE2_SPTR)text, PCRE2_ZERO_TERMINATED, is_anchored ? PCRE2_ANCHORED : 0,
                                  &status, &offset, matcher->context);
    if (!pattern->code)
        return error_null(matcher->error, ERROR_SYSTEM, "cannot compile the pattern %s", text);
    pattern->earlier = matcher->latest;
    return matcher->latest = pattern;
}

bool matcher_search(struct matcher *matcher, struct pattern *pattern, const char *text, struct match *match)
{
    if (matcher->has_failed)
        return false;
    if (++pattern->searches == SEARCHES_BEFORE_JIT)
        pcre2_jit_compile(pattern->code, PCRE2_JIT_COMPLETE);
    size_t size = strlen(text);
    int groups = size > MOST_TEXT_BYTES
                     ? PCRE2_ERROR_MATCHLIMIT
                     : pcre2_match(pattern->code, (PCRE2_SPTR)text, size, 0, 0, matcher->found, NULL);
    if (groups == PCRE2_ERROR_NOMATCH)
        return false;
    matcher->has_failed = groups <= 0;
    if (groups == PCRE2_ERROR_NOMEMORY)
        return error_no_memory(matcher->error);
    if (groups <= 0)
        return error_set(matcher->error, ERROR_UNSUPPORTED,
                         "the name %.200s is too long or intricate to match", text) ||
               error_hint(matcher->error, "To keep the names as they are, give --names trained.");
    const size_t *ends = pcre2_get_ovector_pointer(matcher->found);
    *match = (struct match){ .start = ends[0], .size = ends[1] - ends[0] };
    if (groups > 1 && ends[2] != PCRE2_UNSET) {
        match->group_start = ends[2];
        match->group_size = ends[3] - ends[2];
    }
    return true;
}
