#include "base/map.h"

#include "unit.h"

#include <stdio.h>
#include <time.h>
#include <xxhash.h>

/* Unseeded, these keys would fill one run of slots, and take 10 billion probes. */
TEST(keys_chosen_to_collide_do_not)
{
    enum { KEYS = 150000, SLOTS = 1 << 19, CROWDED_SLOTS = SLOTS / 16 };
    text_list keys = { 0 };
    for (uint64_t number = 0; keys.count < KEYS; number++) {
        char key[24];
        size_t size = (size_t)snprintf(key, sizeof key, "%" PRIx64, number);
        if (XXH3_64bits(key, size) % SLOTS < CROWDED_SLOTS)
            assert_made(vector_push(&arena, &keys, arena_string(&arena, key, size, &error), &error));
    }
    struct map map = { 0 };
    clock_t start = clock();
    vector_each (key, &keys)
        assert_made(map_put(&map, &arena, *key, key, &error));
    vector_each (key, &keys)
        assert_ptr_equal(map_get(&map, *key), key);
    assert_int_equal(map.capacity, SLOTS);
    assert_true(clock() - start < CLOCKS_PER_SEC);
}

int main(void)
{
    const struct CMUnitTest tests[] = { cmocka_unit_test(keys_chosen_to_collide_do_not) };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
