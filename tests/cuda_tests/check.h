/* These tests also run on machines that lack cmocka. */
#pragma once

#include "base/error.h"

#include <stdio.h>
#include <stdlib.h>

static inline _Noreturn void check_fail(const char *file, int line, const char *what)
{
    fprintf(stderr, "%s:%d: failed: %s\n", file, line, what);
    abort();
}

#define CHECK(condition) ((condition) ? (void)0 : check_fail(__FILE__, __LINE__, #condition))
/* For a call that fills `error`. */
#define CHECK_DONE(call, error) ((call) ? (void)0 : check_fail(__FILE__, __LINE__, (error)->message))
#define RUN(test) (fprintf(stderr, "%s\n", #test), test())
