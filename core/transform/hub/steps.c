#include "transform/hub/steps.h"

#include "base/text.h"
#include "container/json.h"
#include "transform/hub/tables.h"

#include <stdlib.h>
#include <string.h>

struct step {
    const struct step_context *context;
    const text_list *words; /* the verb, then its arguments */
    const piece_list *in;
    piece_list *out;
};

static const char *argument(const struct step *step, size_t index)
{
    return index + 1 < step->words->count ? step->words->items[index + 1] : "";
}

static unsigned number_argument(const struct step *step, size_t index)
{
    return (unsigned)strtoul(argument(step, index), NULL, 10);
}

static bool emit(const struct step *step, const struct array *values, size_t target, uint64_t number)
{
    const struct step_context *context = step->context;
    if (step->out->count == MAX_TENSORS)
        return error_set(context->error, ERROR_UNSUPPORTED, "has more than %d pieces", MAX_TENSORS);
    return values &&
           vector_push(context->arena, step->out, ((struct piece){ values, target, number }), context->error);
}

static bool misshapen(const struct step *step, const struct array *values)
{
    return error_set(step->context->error, ERROR_UNSUPPORTED, "its shape %s does not allow the step `%s`",
                     shape_text(&values->shape).text, step->words->items[0]);
}

/* A positive number from a sub-config, or from the top where there is no such sub-config. */
static uint64_t setting(const struct step *step, const char *sub_config, const char *key)
{
    const cJSON *top = step->context->config, *sub = json_get(top, sub_config);
    int64_t value = json_integer(json_get(sub ? sub : top, key), 0);
    if (value > 0 && value <= MAX_TENSORS)
        return (uint64_t)value;
    error_set(step->context->error, ERROR_UNSUPPORTED, "the config does not state a usable %s", key);
    return 0;
}

/* join:DIMENSION */
static bool join(const struct step *step)
{
    const struct step_context *context = step->context;
    array_list parts = { 0 };
    vector_each (piece, step->in)
        if (!vector_push(context->arena, &parts, piece->values, context->error))
            return false;
    return emit(
        step,
        array_concat(parts.items, parts.count, number_argument(step, 0), context->arena, context->error), 0,
        0);
}

/* cut:DIMENSION gives a piece to each target; cut:DIMENSION:SETTING gives that many to the one target. */
static bool cut(const struct step *step)
{
    const struct step_context *context = step->context;
    const struct array *whole = step->in->items[0].values;
    unsigned dimension = number_argument(step, 0);
    bool is_numbered = *argument(step, 1);
    uint64_t count = is_numbered ? setting(step, "text_config", argument(step, 1)) : context->targets;
    if (!count)
        return false;
    uint64_t total = dimension < whole->shape.rank ? whole->shape.dims[dimension] : 0,
             size = divide_up(total, count);
    if (size * (count - 1) >= total)
        return misshapen(step, whole);
    for (uint64_t i = 0; i < count; i++) {
        const struct array *part = array_slice(whole, dimension, i * size, min_u64(size, total - i * size),
                                               context->arena, context->error);
        if (!emit(step, part, is_numbered ? 0 : i, i))
            return false;
    }
    return true;
}

/* unstack numbers the entries of the first dimension. */
static bool unstack(const struct step *step)
{
    const struct step_context *context = step->context;
    vector_each (piece, step->in) {
        const struct shape *stacked = &piece->values->shape;
        if (stacked->rank < 2 || !piece->values->count || stacked->dims[0] > MAX_TENSORS)
            return misshapen(step, piece->values);
        for (uint64_t i = 0; i < stacked->dims[0]; i++)
            if (!emit(step, array_entry(piece->values, i, context->arena, context->error), piece->target, i))
                return false;
    }
    return true;
}

static const struct array *swap_dimensions(const struct step *step, const struct array *source,
                                           struct shape shape, unsigned first, unsigned second)
{
    struct shape strides = shape_strides(&shape), swapped = shape, swapped_strides = strides;
    swapped.dims[first] = shape.dims[second];
    swapped.dims[second] = shape.dims[first];
    swapped_strides.dims[first] = strides.dims[second];
    swapped_strides.dims[second] = strides.dims[first];
    return array_view(source, &swapped, &swapped_strides, 0, step->context->arena, step->context->error);
}

/* transpose:DIMENSION:DIMENSION */
static bool transpose(const struct step *step)
{
    const struct array *values = step->in->items[0].values;
    unsigned first = number_argument(step, 0), second = number_argument(step, 1);
    if (first >= values->shape.rank || second >= values->shape.rank)
        return misshapen(step, values);
    return emit(step, swap_dimensions(step, values, values->shape, first, second), 0, 0);
}

/* In each of `blocks` equal runs of a dimension, deals the two halves out alternately. */
static bool zip_halves(const struct step *step, const struct piece *piece, unsigned dimension,
                       uint64_t blocks)
{
    const struct array *values = piece->values;
    if (dimension >= values->shape.rank || !values->count || values->shape.dims[dimension] % (2 * blocks))
        return misshapen(step, values);
    uint64_t inner = shape_strides(&values->shape).dims[dimension],
             half = values->shape.dims[dimension] / blocks / 2;
    const struct array *zipped =
        swap_dimensions(step, values, *SHAPE(values->count / (2 * half * inner), 2, half, inner), 1, 2);
    return emit(step, array_range(zipped, 0, &values->shape, step->context->arena, step->context->error),
                piece->target, piece->number);
}

/* zip:DIMENSION */
static bool zip(const struct step *step)
{
    return zip_halves(step, &step->in->items[0], number_argument(step, 0), 1);
}

/* rotary:COUNT:SUB_CONFIG zips each head's rows, in the first COUNT pieces. */
static bool rotary(const struct step *step)
{
    uint64_t heads = setting(step, argument(step, 1), "num_attention_heads");
    for (size_t i = 0; heads && i < step->in->count; i++) {
        const struct piece *piece = &step->in->items[i];
        if (!(i < number_argument(step, 0) ? zip_halves(step, piece, 0, heads)
                                           : emit(step, piece->values, 0, 0)))
            return false;
    }
    return heads != 0;
}

static bool run_step(const struct step *step)
{
    static const struct {
        const char *name;
        bool (*run)(const struct step *);
    } verbs[] = { { "join", join },           { "cut", cut }, { "unstack", unstack },
                  { "transpose", transpose }, { "zip", zip }, { "rotary", rotary } };
    for (size_t i = 0; i < COUNT_OF(verbs); i++)
        if (text_equals(step->words->items[0], verbs[i].name))
            return verbs[i].run(step);
    return error_set(step->context->error, ERROR_UNSUPPORTED, "ckptfs does not know the step `%s`",
                     step->words->items[0]);
}

bool steps_run(const char *steps, piece_list *pieces, const struct step_context *context)
{
    text_list list = { 0 };
    if (*steps && !list_split(steps, ' ', &list, context->arena, context->error))
        return false;
    vector_each (text, &list) {
        text_list words = { 0 };
        piece_list out = { 0 };
        if (!list_split(*text, ':', &words, context->arena, context->error) ||
            !run_step(&(struct step){ context, &words, pieces, &out }))
            return false;
        *pieces = out;
    }
    return true;
}
