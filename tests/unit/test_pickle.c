/* The valid pickles are what Python's pickle.dumps gives for the value in the comment. */
#include "container/pickle.h"

#include "unit.h"

static const struct value *parse(const char *bytes, size_t size)
{
    return pickle_parse(&(struct cursor){ (const uint8_t *)bytes, size }, NULL, NULL, &arena, &error);
}

#define PARSE(literal) parse(literal, sizeof(literal) - 1)

/* [0, 255, 256, 65536, -1, -2**31, 2**31, -2**40, 2**63 - 1, -2**63, 2**64] */
static const char integers[] =
    "\200\002]q\000(K\000K\377M\000\001J\000\000\001\000J\377\377\377\377J\000\000\000\200\212\005"
    "\000\000\000\200\000\212\006\000\000\000\000\000\377\212\010\377\377\377\377\377\377\377\177\212"
    "\010\000\000\000\000\000\000\000\200\212\011\000\000\000\000\000\000\000\000\001e.";
/* OrderedDict(args=Namespace(lr=0.5, name='é'), shape=(3, 4), flag=True, none=None) */
static const char nested_protocol_2[] =
    "\200\002ccollections\012OrderedDict\012q\000)Rq\001(X\004\000\000\000argsq\002cargparse\012Na"
    "mespace\012q\003)\201q\004}q\005(X\002\000\000\000lrq\006G\077\340\000\000\000\000\000\000X\004"
    "\000\000\000nameq\007X\002\000\000\000\303\251q\010ubX\005\000\000\000shapeq\011K\003K\004\206"
    "q\012X\004\000\000\000flagq\013\210X\004\000\000\000noneq\014Nu.";
/* The same. */
static const char nested_protocol_5[] =
    "\200\005\225\204\000\000\000\000\000\000\000\214\013collections\224\214\013OrderedDict\224\223"
    "\224)R\224(\214\004args\224\214\010argparse\224\214\011Namespace\224\223\224)\201\224}\224(\214"
    "\002lr\224G\077\340\000\000\000\000\000\000\214\004name\224\214\002\303\251\224ub\214\005shap"
    "e\224K\003K\004\206\224\214\004flag\224\210\214\004none\224Nu.";

TEST(integers_of_every_width)
{
    static const int64_t expected[] = {
        0, 255, 256, 65536, -1, INT32_MIN, INT64_C(1) << 31, -(INT64_C(1) << 40), INT64_MAX, INT64_MIN
    };
    const struct value *list = PARSE(integers);
    assert_int_equal(value_length(list), COUNT_OF(expected) + 1);
    for (size_t i = 0; i < COUNT_OF(expected); i++)
        assert_int_equal(value_integer(value_at(list, i), 7), expected[i]);
    assert_int_equal(value_integer(value_at(list, COUNT_OF(expected)), 7), 7); /* not 2**64 cut down to 0 */
}

TEST(objects_read_alike_in_old_and_new_protocols)
{
    const struct value *roots[] = { PARSE(nested_protocol_2), PARSE(nested_protocol_5) };
    for (size_t i = 0; i < COUNT_OF(roots); i++) {
        const struct value *arguments = value_get(roots[i], "args");
        struct shape shape;
        assert_int_equal(value_pairs(roots[i]), 4);
        assert_string_equal(value_text(value_key(roots[i], 1)), "shape");
        assert_true(value_is_a(arguments, "Namespace"));
        assert_true(value_get(arguments, "lr")->real == 0.5);
        assert_string_equal(value_text(value_get(arguments, "name")), "é");
        assert_made(value_shape(value_get(roots[i], "shape"), &shape, &error));
        assert_true(shape_equals(&shape, SHAPE(3, 4)));
        assert_int_equal(value_get(roots[i], "flag")->kind, VALUE_BOOL);
        assert_true(value_is_none(value_get(roots[i], "none")));
        assert_null(value_get(roots[i], "absent"));
    }
}

TEST(every_truncation_is_incomplete)
{
    for (size_t size = 0; size < sizeof nested_protocol_2 - 1; size++)
        assert_refused(parse(nested_protocol_2, size), ERROR_INCOMPLETE);
    assert_refused(PARSE("\216\377\377\377\377\377\377\377\377."), ERROR_INCOMPLETE); /* 2**64 - 1 bytes */
}

TEST(a_list_may_hold_itself)
{
    const struct value *list = PARSE("\200\002]q\000h\000a.");
    assert_made(list);
    assert_ptr_equal(value_at(list, 0), list);
}

TEST(the_cursor_stops_after_one_pickle)
{
    struct cursor in = { (const uint8_t *)"K\001.K\002.", 6 };
    assert_int_equal(value_integer(pickle_parse(&in, NULL, NULL, &arena, &error), 0), 1);
    assert_int_equal(value_integer(pickle_parse(&in, NULL, NULL, &arena, &error), 0), 2);
}

TEST(malformed_programs_are_corrupt)
{
    static const char *const programs[] = {
        ".",                   /* nothing to return */
        "Nt.",                 /* no mark */
        "N(0.",                /* a pop through a mark */
        "h\005.",              /* never stored */
        "Nr\377\377\377\177.", /* a memo of 2**31 slots */
        "}(Nu.",               /* a key with no value */
        "NNa.",                /* an append to None */
        "]Nb.",                /* state for a list */
        "NN\223.",             /* a class with no name */
        "\377.",
    };
    for (size_t i = 0; i < COUNT_OF(programs); i++)
        assert_refused(parse(programs[i], strlen(programs[i])), ERROR_CORRUPT);
}

TEST(nesting_stops_at_the_limit)
{
    char program[2 * MAX_PICKLE_NESTING + 2];
    memset(program, '(', MAX_PICKLE_NESTING + 1);
    memset(program + MAX_PICKLE_NESTING + 1, 't', MAX_PICKLE_NESTING);
    program[sizeof program - 1] = '.';
    assert_made(parse(program + 1, sizeof program - 1));
    assert_refused(parse(program, sizeof program), ERROR_UNSUPPORTED);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(integers_of_every_width),
        cmocka_unit_test(objects_read_alike_in_old_and_new_protocols),
        cmocka_unit_test(every_truncation_is_incomplete),
        cmocka_unit_test(a_list_may_hold_itself),
        cmocka_unit_test(the_cursor_stops_after_one_pickle),
        cmocka_unit_test(malformed_programs_are_corrupt),
        cmocka_unit_test(nesting_stops_at_the_limit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
