/* Lists the arrays that verify reads, and what each should equal. */
#include "check/verification.h"

#include "base/text.h"
#include "catalog/origin.h"
#include "catalog/parameter_state.h"
#include "catalog/sample.h"

#include <string.h>

struct planner {
    struct verification *verification;
    struct arena *arena;
    struct map by_array, by_start;
    struct error *error;
};

static struct subject *find_subject(struct planner *planner, const char *name, const struct array *values)
{
    const char *address = arena_format(planner->arena, planner->error, "%p", (const void *)values);
    struct subject *subject = address ? map_get(&planner->by_array, address) : NULL;
    if (subject || !address)
        return subject;
    subject = arena_copy(planner->arena, &(struct subject){ .name = name, .values = values }, sizeof *subject,
                         planner->error);
    return subject && map_put(&planner->by_array, planner->arena, address, subject, planner->error) &&
                   vector_push(planner->arena, &planner->verification->subjects, subject, planner->error)
               ? subject
               : NULL;
}

static bool add_copy(struct planner *planner, struct subject *subject, struct copy copy)
{
    if (!subject || copy.values->count == subject->values->count)
        return subject && vector_push(planner->arena, &subject->copies, copy, planner->error);
    const char *path = array_origin_path(copy.values, 0);
    findings_add(&planner->verification->findings,
                 (struct finding){ copy.severity, "replica", path, copy.name, NULL },
                 "%s: its copy of %s is %s, not %s", path ? path : "a file", copy.name,
                 shape_text(&copy.values->shape).text, shape_text(&subject->values->shape).text);
    return true;
}

/* Many files do not tell parameters from buffers, so the name has a say. GPT-2's mask is a lone `bias`. */
static bool is_weight(struct planner *planner, const char *name)
{
    const struct catalog *catalog = planner->verification->catalog;
    const struct tensor *tensor = catalog_find(catalog, name);
    if (text_ends_with(name, "weight") ||
        (tensor && (tensor->group != NO_GROUP || tensor->is_own_parameter || tensor->state)))
        return true;
    return text_ends_with(name, "bias") &&
           (!tensor || catalog_find(catalog, arena_format(planner->arena, planner->error, "%.*sweight",
                                                          (int)(strlen(name) - strlen("bias")), name)));
}

/* Opening a checkpoint takes two large tensors for one if a sample of them agrees. This finds every pair that
 * it could take so, whatever the config. A failed read is left for the full pass to report. */
static bool find_sampled_twin(struct planner *planner, const struct tensor *tensor,
                              const struct tensor **twin)
{
    const struct array *values = tensor->values;
    struct error ignored;
    uint64_t digest;
    bool match = false;
    *twin = NULL;
    if (array_is_sampled_whole(values) || !array_sample_start(values, cpu_read, &digest, &ignored))
        return true;
    const char *key = arena_format(planner->arena, planner->error, "%d %s %" PRIx64, values->dtype,
                                   shape_text(&values->shape).text, digest);
    const struct tensor *earlier = key ? map_get(&planner->by_start, key) : NULL;
    if (!earlier)
        return key && map_put(&planner->by_start, planner->arena, key, tensor, planner->error);
    if (!(earlier->is_own_parameter && tensor->is_own_parameter) &&
        array_samples_match(values, earlier->values, cpu_read, &match, &ignored) && match)
        *twin = earlier;
    return true;
}

static bool add_values(struct planner *planner, const struct tensor *tensor)
{
    const struct tensor *twin;
    if (!find_sampled_twin(planner, tensor, &twin))
        return false;
    const struct tensor *original = twin ? twin : tensor;
    struct subject *subject = find_subject(planner, original->name, original->values);
    if (!subject)
        return false;
    subject->is_scanned = true;
    subject->may_be_infinite = !is_weight(planner, original->name);
    struct copy tie = { .kind = COPY_TIE,
                        .name = tensor->name,
                        .values = tensor->values,
                        .severity = is_weight(planner, tensor->name) ? SEVERITY_FINDING : SEVERITY_WARNING };
    if (twin && !add_copy(planner, subject, tie))
        return false;
    if (!tensor->working_copy)
        return true;
    if (!planner->verification->catalog->evidence.has_quantized_copies)
        return add_copy(
            planner, subject,
            (struct copy){ .kind = COPY_WORKING, .name = tensor->name, .values = tensor->working_copy });
    if ((subject = find_subject(planner, tensor->name, tensor->working_copy)))
        subject->is_scanned = true;
    return subject != NULL;
}

static bool add_moments(struct planner *planner, const struct tensor *tensor)
{
    vector_each (moment, &tensor->state->moments) {
        struct subject *subject = find_subject(planner, tensor->name, moment->values);
        if (!subject)
            return false;
        subject->moment = moment->name;
        subject->is_scanned = true;
    }
    return true;
}

static bool add_replica(struct planner *planner, const struct replica *replica)
{
    bool may_differ = replica->may_be_buffer && !is_weight(planner, replica->name);
    struct copy copy = { .kind = COPY_REPLICA,
                         .severity = may_differ ? SEVERITY_WARNING : SEVERITY_FINDING,
                         .name = replica->name,
                         .values = replica->copy };
    return add_copy(planner, find_subject(planner, replica->name, replica->original), copy);
}

bool verification_list_subjects(struct verification *verification, struct error *error)
{
    const struct catalog *catalog = verification->catalog;
    struct planner planner = { .verification = verification, .arena = &verification->arena, .error = error };
    vector_each (each, &catalog->tensors) {
        const struct tensor *tensor = *each, *original = catalog_find(catalog, tensor->tied_to);
        if (!tensor->values || tensor->is_from_base)
            continue;
        if ((!(original && original->values) && !add_values(&planner, tensor)) ||
            (tensor->state && !add_moments(&planner, tensor)))
            return false;
    }
    vector_each (replica, &catalog->evidence.replicas)
        if (!add_replica(&planner, replica))
            return false;
    return true;
}
