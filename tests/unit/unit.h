/* cmocka, with an arena and an error for the tests of one program to share. */
#pragma once

#include "base/arena.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

__attribute__((unused)) static struct arena arena;
static struct error error;

#define TEST(name) static void name(__attribute__((unused)) void **state)

static inline _Noreturn void fail_with_error(const char *file, int line)
{
    print_error("%s\n", error.message);
    _fail(file, line);
    abort();
}

#define assert_made(result) ((result) ? (void)0 : fail_with_error(__FILE__, __LINE__))
#define assert_refused(result, expected_kind)                                                                \
    do {                                                                                                     \
        error.kind = ERROR_NONE;                                                                             \
        assert_false(result);                                                                                \
        assert_int_equal(error.kind, expected_kind);                                                         \
    } while (0)
