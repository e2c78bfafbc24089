#include "model/resume/common_step.h"

#include <stdatomic.h>

struct step_source {
    const char *name;
    const struct array *step;
};

struct common_step {
    VECTOR(struct step_source) sources;
    _Atomic int32_t value; /* NO_STEP until it is known */
    const struct array *bytes;
};

static const struct array *compare_steps(struct common_step *common, struct error *error)
{
    float first = 0, step;
    vector_each (source, &common->sources) {
        if (!cpu_read(source->step, 0, 1, &step, error))
            return NULL;
        if (!(step >= 0 && step < (float)INT32_MAX))
            return error_null(error, ERROR_CORRUPT, "the optimizer's step of %s is %g", source->name, step);
        first = source == common->sources.items ? step : first;
        if (step != first)
            return error_null(error, ERROR_UNSUPPORTED,
                              "%s had %.0f steps and %s had %.0f, but DeepSpeed keeps one count for both",
                              common->sources.items[0].name, first, source->name, step);
    }
    atomic_compare_exchange_strong(&common->value, &(int32_t){ NO_STEP }, (int32_t)first);
    return common->bytes;
}

static const struct array *resolve(const struct array *deferred, struct error *error)
{
    struct common_step *common = deferred->deferred.context;
    return common->value == NO_STEP ? compare_steps(common, error) : common->bytes;
}

const struct array *resume_common_step(struct resume *resume)
{
    struct arena *arena = resume->arena;
    struct error *error = resume->error;
    struct common_step *common = arena_new(arena, struct common_step, error);
    bool needs_reads = false;
    if (!common || !(common->bytes = array_memory((void *)&common->value, sizeof(int32_t), arena, error)))
        return NULL;
    common->value = NO_STEP;
    vector_each (group, &resume->groups)
        vector_each (parameter, &group->parameters) {
            struct step_source source = { parameter->tensor->name, parameter->state[ADAM_STEP] };
            needs_reads |= source.step->kind != ARRAY_MEMORY;
            if (!vector_push(arena, &common->sources, source, error))
                return NULL;
        }
    return needs_reads ? array_deferred(DTYPE_U8, &common->bytes->shape, resolve, common, arena, error)
                       : compare_steps(common, error);
}
