/* Compares the steps that the optimizer counted with one another, and with the model's. Readers already
 * refuse ranks whose own files state different steps. */
#include "check/verification.h"

#include "base/text.h"
#include "catalog/origin.h"
#include "catalog/parameter_state.h"
#include "check/elements.h"

struct step {
    int64_t number;
    const char *tensor;
    const char *path; /* NULL unless the count is a tensor of its own */
};

/* The counts that one file holds. */
struct file_steps {
    struct step highest;
    uint64_t count;
};

/* A count that cannot be read fails its checksum, or is reported with the tensors. */
static struct step read_step(const struct tensor *tensor)
{
    const struct array *stored = tensor->state->step_tensor;
    struct step step = { tensor->state->step, tensor->name, NULL };
    struct error ignored;
    uint64_t element;
    if (!stored || stored->count != 1 || !cpu_read(stored, 0, 1, &element, &ignored))
        return step;
    step.number = step_from_number(elements_value(stored->dtype, &element, 0));
    step.path = array_origin_path(stored, 0);
    return step;
}

typedef VECTOR(struct file_steps *) file_steps_list;

static bool count_in_file(struct map *by_path, file_steps_list *files, struct step step, struct arena *arena,
                          struct error *error)
{
    struct file_steps *file = map_ensure(by_path, arena, step.path, sizeof *file, error);
    if (!file || (!file->count && !vector_push(arena, files, file, error)))
        return false;
    if (!file->count++ || step.number > file->highest.number)
        file->highest = step;
    return true;
}

/* A parameter that got no gradient falls behind, so a lone count proves nothing about its file. */
static void report_file(struct findings *findings, const struct file_steps *file, struct step highest)
{
    struct finding finding = { file->count > 1 ? SEVERITY_FINDING : SEVERITY_WARNING, "step",
                               file->highest.path, file->highest.tensor, NULL };
    if (file->highest.number != highest.number)
        findings_add(findings, finding,
                     "%s: the optimizer's state there, as of %s, is from step %" PRId64
                     ", but that in %s is from step %" PRId64,
                     finding.file, finding.tensor, file->highest.number,
                     highest.path ? highest.path : "other files", highest.number);
}

/* An optimizer falls behind when fp16 overflows, or when it is reset. It gets ahead only where a step is
 * several updates, or steps count from 0, and neither is so under DeepSpeed or Trainer. */
static void compare_with_model(struct verification *verification, struct step highest)
{
    const struct catalog *catalog = verification->catalog;
    const struct folder *folder = verification->model->location.trail.items[0];
    bool is_deepspeed = text_after(catalog->format, "DeepSpeed") != NULL;
    bool counts_updates = is_deepspeed || folder_file(folder, "trainer_state.json");
    if (catalog->step == NO_STEP || highest.number == NO_STEP || highest.number == catalog->step)
        return;
    if (is_deepspeed && highest.number - 1 == catalog->step)
        return; /* it may create the state with an update of zero gradients */
    bool is_wrong = counts_updates && highest.number > catalog->step;
    struct finding finding = { is_wrong ? SEVERITY_FINDING : SEVERITY_WARNING, "step",
                               highest.path ? highest.path : folder->path, highest.tensor, NULL };
    findings_add(&verification->findings, finding,
                 "%s: the optimizer's state of %s is from step %" PRId64
                 ", but the model is from step %" PRId64 "%s",
                 finding.file, finding.tensor, highest.number, catalog->step,
                 is_wrong ? "" : "; skipped updates, a reset or another way of counting would explain it");
}

bool verification_check_steps(struct verification *verification, struct error *error)
{
    struct step highest = { .number = NO_STEP };
    struct map by_path = { 0 };
    file_steps_list files = { 0 };
    vector_each (tensor, &verification->catalog->tensors) {
        if (!(*tensor)->state)
            continue;
        struct step step = read_step(*tensor);
        highest = step.number > highest.number ? step : highest;
        if (step.path && !count_in_file(&by_path, &files, step, &verification->arena, error))
            return false;
    }
    vector_each (file, &files)
        report_file(&verification->findings, *file, highest);
    compare_with_model(verification, highest);
    return true;
}
