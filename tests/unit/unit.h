/* cmocka, with an arena and an error for the tests of one program to share. */
#pragma once

#include "base/arena.h"

#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

__attribute__((unused)) static struct arena arena;
__attribute__((unused)) static struct error error;

#define TEST(name) static void name(__attribute__((unused)) void **state)

#define assert_made(result) assert_string_equal((result) ? "" : error.message, "")
#define assert_refused(result, expected_kind)                                                                \
    do {                                                                                                     \
        error.kind = ERROR_NONE;                                                                             \
        assert_false(result);                                                                                \
        assert_int_equal(error.kind, expected_kind);                                                         \
    } while (0)
