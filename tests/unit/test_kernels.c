/* Every set of cast kernels that this processor supports gives the portable set's bytes and verdict on
 * overflow. It prints their names. It needs no cmocka, so that it also builds for another architecture. */
#include "engine/cast.h"

#include "seeded.h"

#include <stdio.h>
#include <string.h>

enum { PATTERNS = 1 << 16, MAX_SKEW = 64, ROOM = 4 * PATTERNS + 2 * MAX_SKEW, SHORT_RUN = 70 };

static const enum dtype floats[] = { DTYPE_F32, DTYPE_BF16, DTYPE_F16 };
static char input[ROOM], expected[ROOM], got[ROOM];

static bool agrees(const struct cast_kernels *kernels, enum dtype to, enum dtype from, const char *in,
                   size_t count)
{
    size_t skew = random_below(MAX_SKEW), span = count * dtype_size(to) + 2 * MAX_SKEW;
    memset(expected, 1, span);
    memset(got, 1, span);
    return cast_elements(kernels, got + skew, to, in, from, count) ==
               cast_elements(&cast_portable, expected + skew, to, in, from, count) &&
           memcmp(got, expected, span) == 0;
}

/* Every upper half, over lower halves at and beside each bit at which a tie can fall. */
static bool agrees_on_patterns(const struct cast_kernels *kernels, enum dtype to, enum dtype from)
{
    size_t width = dtype_size(from);
    for (uint32_t round = 0; round < 3 * 16; round++) {
        char *in = input + random_below(MAX_SKEW);
        for (uint32_t upper = 0; upper < PATTERNS; upper++) {
            uint32_t bits = width == 2 ? upper : (upper << 16) + (round / 3 << 12) + round % 3 - 1;
            memcpy(in + upper * width, &bits, width);
        }
        if (!agrees(kernels, to, from, in, PATTERNS))
            return false;
    }
    return true;
}

/* One large value, in each lane and in the tail. */
static bool agrees_on_short_runs(const struct cast_kernels *kernels, enum dtype to, enum dtype from)
{
    static const uint32_t edges[] = {
        0x477FEFFF, 0x477FF000, 0xC7800000, 0x7F7FFFFF, 0x7F800000, 0x7FC00001
    };
    size_t width = dtype_size(from);
    for (size_t edge = 0; edge < sizeof edges / sizeof *edges; edge++)
        for (size_t count = 1; count < SHORT_RUN; count++)
            for (size_t at = 0; at < count; at++) {
                uint32_t bits = edges[edge] >> (32 - 8 * width);
                memset(input, 0, count * width);
                memcpy(input + at * width, &bits, width);
                if (!agrees(kernels, to, from, input, count))
                    return false;
            }
    return true;
}

int main(void)
{
    for (const struct cast_kernels *const *set = cast_kernel_sets; *set; set++) {
        if (!(*set)->is_supported())
            continue;
        for (size_t pair = 0; pair < 9; pair++) {
            enum dtype from = floats[pair / 3], to = floats[pair % 3];
            if (from == to || (agrees_on_patterns(*set, to, from) && agrees_on_short_runs(*set, to, from)))
                continue;
            printf("%s differs from %s to %s\n", (*set)->name, dtype_name(from, SPELLING_USER),
                   dtype_name(to, SPELLING_USER));
            return 1;
        }
        puts((*set)->name);
    }
    return 0;
}
