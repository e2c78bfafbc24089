#include "check/crc.h"

#include "seeded.h"
#include "unit.h"

#include <zlib.h>

TEST(any_length_start_and_seed_gives_zlibs_crc)
{
    static uint8_t bytes[1 << 16];
    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = (uint8_t)random_below(256);
    for (size_t size = 0; size < sizeof bytes - 64; size += size < 1100 ? 1 : 997) {
        const uint8_t *start = bytes + random_below(64);
        uint32_t seed = (uint32_t)random_below(UINT32_MAX);
        assert_int_equal(crc_update(seed, start, size), crc32_z(seed, start, size));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = { cmocka_unit_test(any_length_start_and_seed_gives_zlibs_crc) };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
