#include "container/json.h"

#include "unit.h"

#include <math.h>

static cJSON *parse(const char *text)
{
    return json_parse(text, strlen(text), &error);
}

static void assert_prints(cJSON *json, const char *expected)
{
    assert_made(json);
    assert_string_equal(json_print(json, false, &arena, &error), expected);
    json_free(&json);
}

TEST(numbers_keep_their_spelling)
{
    static const char text[] =
        "{\"a\":[1.0,1,1e-05,9007199254740993,NaN,-Infinity],\"b\\\"2\":\"3 \\\\\",\"c\":4}";
    assert_prints(parse(text), text);
}

TEST(an_integer_is_exact_or_absent)
{
    CLEANUP(json_free)
    cJSON *json = parse("[9007199254740993, 8.0, 8.5, \"8\", 9223372036854775808, NaN, true]");
    assert_int_equal(json_integer(cJSON_GetArrayItem(json, 0), -1), 9007199254740993);
    assert_int_equal(json_integer(cJSON_GetArrayItem(json, 1), -1), 8);
    for (int i = 2; i <= cJSON_GetArraySize(json); i++)
        assert_int_equal(json_integer(cJSON_GetArrayItem(json, i), -1), -1);
}

TEST(reals_are_written_as_python_writes_them)
{
    assert_prints(json_create_real(0.1), "0.1");
    assert_prints(json_create_real(0.1 + 0.2), "0.30000000000000004");
    assert_prints(json_create_real(10000), "10000.0");
    assert_prints(json_create_real(1e-8), "1e-08");
    assert_prints(json_create_real(INFINITY), "null");
}

TEST(the_last_of_a_repeated_key_wins_as_in_python)
{
    assert_prints(parse("{\"a\":1,\"b\":{\"c\":2,\"c\":3,\"c\":[4]},\"a\":5}"),
                  "{\"b\":{\"c\":[4]},\"a\":5}");
}

TEST(setting_a_key_keeps_its_place)
{
    cJSON *json = parse("{\"dtype\":null,\"Dtype\":1}");
    assert_made(json_set(json, "dtype", json_create_text("bfloat16"), &error));
    assert_made(json_set(json, "shape", json_create_shape(SHAPE(2, 3)), &error));
    assert_prints(json, "{\"dtype\":\"bfloat16\",\"Dtype\":1,\"shape\":[2,3]}");
}

TEST(malformed_text_is_corrupt)
{
    static const char *const texts[] = { "",      "{1:2}",       "[1,]",   "{}{}",
                                         "[1 2]", "[\"\3771\"]", "[\"a\\", "[\"a\\u0000b\"]" };
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        assert_refused(parse(texts[i]), ERROR_CORRUPT);
    assert_refused(json_parse("{}\0", 3, &error), ERROR_CORRUPT);
    assert_refused(parse("{\n\"a\": 1,\n\"b\" 2}"), ERROR_CORRUPT);
    assert_non_null(strstr(error.message, "line 3"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(numbers_keep_their_spelling),
        cmocka_unit_test(an_integer_is_exact_or_absent),
        cmocka_unit_test(reals_are_written_as_python_writes_them),
        cmocka_unit_test(the_last_of_a_repeated_key_wins_as_in_python),
        cmocka_unit_test(setting_a_key_keeps_its_place),
        cmocka_unit_test(malformed_text_is_corrupt),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
