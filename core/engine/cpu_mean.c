#include "engine/cpu.h"

#include "engine/cast.h"
#include "engine/element.h"

/* Elements do not depend on one another, so every vector width gives the same bytes. */
typedef float lanes __attribute__((vector_size(16), aligned(1), may_alias));
typedef int32_t lane_bits __attribute__((vector_size(sizeof(lanes))));

enum { LANES = sizeof(lanes) / sizeof(float) };

/* element_mean, in each lane. */
static lanes finish_lanes(lanes sums, float terms)
{
    lane_bits bits = (lane_bits)(sums / terms), is_nan = (bits & F32_MAGNITUDE) > F32_INFINITY;
    return (lanes)((bits & ~is_nan) | (is_nan & F32_NAN));
}

/* Division by one changes nothing, so only the last term brings a divisor. */
static void accumulate(loose_f32 *sums, const loose_f32 *terms, uint64_t count, float divisor)
{
    uint64_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        lanes sum = *(lanes *)(sums + i) + *(const lanes *)(terms + i);
        if (divisor != 1)
            sum = finish_lanes(sum, divisor);
        *(lanes *)(sums + i) = sum;
    }
    for (; i < count; i++)
        sums[i] = element_number(element_mean(sums[i] + terms[i], divisor));
}

HOLDS_BLOCK bool cpu_read_mean(const struct array *array, uint64_t first, uint64_t count, void *out,
                               struct error *error)
{
    CPU_BLOCK(block);
    size_t terms = array->concat.count;
    for (uint64_t done = 0, step; done < count; done += step) {
        void *sums = (char *)out + done * sizeof(float);
        step = min_u64(count - done, sizeof block / sizeof(float));
        for (size_t i = 0; i < terms; i++) {
            if (!cpu_read(array->concat.parts[i], first + done, step, i ? block : sums, error))
                return false;
            if (i)
                accumulate(sums, (const loose_f32 *)block, step, i + 1 == terms ? (float)terms : 1);
        }
    }
    return true;
}
