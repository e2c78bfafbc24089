#include "base/text.h"

#include "unit.h"

TEST(patterns_match_the_whole_text)
{
    uint64_t numbers[2] = { 0 };
    assert_true(text_match("rank_12_mp_03.pt", "rank_#_mp_#.pt", numbers));
    assert_int_equal(numbers[0], 12);
    assert_int_equal(numbers[1], 3);
    assert_true(text_match("step=1-step=20.ckpt", "*step=#.ckpt", numbers));
    assert_int_equal(numbers[0], 20);
    assert_true(text_match("", "*", NULL));
    assert_false(text_match("rank_1.pt.tmp", "rank_#.pt", NULL));
    assert_false(text_match("rank_.pt", "rank_#.pt", NULL));
    assert_false(text_match("rank_#.pt", "rank_#.pt", NULL));
    assert_false(text_match("rank_-1.pt", "rank_#.pt", NULL));
    assert_false(text_match(NULL, "*", NULL));
}

TEST(prefixes_and_suffixes)
{
    assert_string_equal(text_after("module.weight", "module."), "weight");
    assert_null(text_after("mod", "module."));
    assert_true(text_ends_with("a.pt", ".pt"));
    assert_false(text_ends_with("pt", ".pt"));
    assert_false(text_equals(NULL, NULL));
}

TEST(only_well_formed_utf8_passes)
{
    static const char *const malformed[] = { "\x80",         "\xC3",         "\xC0\xAF",
                                             "\xE0\x80\xAF", "\xED\xA0\x80", "\xF4\x90\x80\x80",
                                             "\xFF" };
    static const char well_formed[] = "aé模\xF4\x8F\xBF\xBF";
    assert_true(text_is_utf8(well_formed, sizeof well_formed - 1));
    for (size_t i = 0; i < COUNT_OF(malformed); i++)
        assert_false(text_is_utf8(malformed[i], strlen(malformed[i])));
}

TEST(printable_text_cannot_drive_a_terminal)
{
    char text[] = "é\x1B[2J\n\x7F-\xC2\x9B-\xFF";
    text_make_printable(text);
    assert_string_equal(text, "é?[2J?\?-?\?-?");
}

TEST(a_list_that_overflows_says_so_once)
{
    char list[20] = "";
    for (int i = 0; i < 9; i++)
        text_append_item(list, sizeof list, "item");
    assert_string_equal(list, "item, item, ...");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(patterns_match_the_whole_text),
        cmocka_unit_test(prefixes_and_suffixes),
        cmocka_unit_test(only_well_formed_utf8_passes),
        cmocka_unit_test(printable_text_cannot_drive_a_terminal),
        cmocka_unit_test(a_list_that_overflows_says_so_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
