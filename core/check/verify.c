/* Runs the checks in order, and makes the report. */
#include "ckptfs.h"

#include "check/blame.h"
#include "check/verification.h"
#include "handle.h"

static void verification_destroy(struct verification *verification)
{
    checksums_destroy(&verification->checksums);
    findings_destroy(&verification->findings);
    arena_destroy(&verification->arena);
}

static void note_unchecked(struct verification *verification, const char *kind, const char *what,
                           const char *reason)
{
    findings_add(&verification->findings, (struct finding){ .severity = SEVERITY_UNCHECKED, .kind = kind },
                 "%s: %s", what, reason);
}

static void report_limits(struct verification *verification)
{
    const struct catalog *catalog = verification->catalog;
    enum error_kind state_error = catalog->evidence.state_error;
    if (catalog->masters_lost)
        note_unchecked(verification, "masters", "the masters' values", catalog->masters_lost);
    if (catalog->evidence.has_quantized_copies)
        note_unchecked(verification, "working-copy", "the working copies",
                       "they are quantized, so the masters do not round to them");
    if (state_error && state_error != ERROR_UNSUPPORTED)
        findings_add(&verification->findings, (struct finding){ .kind = "optimizer" }, "%s",
                     catalog->state_lost);
    else if (catalog->state_lost)
        note_unchecked(verification, "optimizer", "the optimizer's values", catalog->state_lost);
    if (!verification->model->options->keeps_evidence)
        note_unchecked(verification, "replica", "replicas and DCP's checksums",
                       "it was opened without keeps_evidence");
}

static bool report_checksums(struct verification *verification, struct error *error)
{
    suspect_list suspects = { 0 };
    vector_each (each, &verification->subjects) {
        struct suspect suspect = { { (*each)->name, (*each)->moment }, (*each)->values };
        if (!vector_push(&verification->arena, &suspects, suspect, error))
            return false;
        vector_each (copy, &(*each)->copies) {
            suspect = (struct suspect){ { copy->name, (*each)->moment }, copy->values };
            if (!vector_push(&verification->arena, &suspects, suspect, error))
                return false;
        }
    }
    return blame_members(&verification->checksums.members, &suspects,
                         verification->model->engine.settings.threads, &verification->findings, error);
}

static bool run_checks(struct verification *verification, struct error *error)
{
    if (verification->catalog) {
        report_limits(verification);
        if (!verification_list_subjects(verification, error) ||
            !verification_check_steps(verification, error))
            return false;
    }
    return verification_list_archives(verification, error) &&
           verification_check_values(verification, error) &&
           checksums_finish(&verification->checksums, &verification->model->engine, &verification->progress,
                            error) &&
           report_checksums(verification, error);
}

static bool add_totals(const struct verification *verification, cJSON *report, struct error *error)
{
    uint64_t copies[COPY_KIND_COUNT] = { 0 }, tensors = 0, moments = 0;
    vector_each (subject, &verification->subjects) {
        tensors += (*subject)->is_scanned && !(*subject)->moment;
        moments += (*subject)->moment != NULL;
        vector_each (copy, &(*subject)->copies)
            copies[copy->kind]++;
    }
    const struct {
        const char *key;
        uint64_t count;
    } totals[] = { { "files", verification->files },
                   { "checksums", verification->checksums.count },
                   { "checksummed_bytes", verification->checksums.bytes },
                   { "tensors", tensors },
                   { "moments", moments },
                   { "working_copies", copies[COPY_WORKING] },
                   { "replicas", copies[COPY_REPLICA] },
                   { "ties", copies[COPY_TIE] } };
    cJSON *checked = cJSON_CreateObject();
    if (!json_add(report, "checked", checked, error))
        return false;
    for (size_t i = 0; i < COUNT_OF(totals); i++)
        if (!json_add(checked, totals[i].key, json_create_integer((int64_t)totals[i].count), error))
            return false;
    return true;
}

static bool fill_report(struct verification *verification, const char *source, cJSON *report,
                        struct error *error)
{
    const struct location *location = &verification->model->location;
    const struct catalog *catalog = verification->catalog;
    const char *path = location->trail.count && !location->is_file ? location->trail.items[0]->path : source;
    return json_add(report, "checkpoint", json_create_text(path), error) &&
           json_add(report, "run", json_create_text(location->run ? location->run->path : NULL), error) &&
           json_add(report, "format", json_create_text(catalog ? catalog->format : NULL), error) &&
           add_totals(verification, report, error) &&
           findings_to_json(&verification->findings, report, error);
}

/* `refusal` is why the model has no catalog, if so. The files that were opened are still checked then. */
static char *verify_model(struct model *model, const char *source, const struct error *refusal,
                          struct ckptfs_error *published)
{
    struct error error = { 0 };
    CLEANUP(json_free) cJSON *report = cJSON_CreateObject();
    CLEANUP(verification_destroy)
    struct verification verification = {
        .model = model,
        .catalog = model->as_saved ? model->as_saved : model->trained,
        .findings.lock = PTHREAD_MUTEX_INITIALIZER,
        .checksums = { .findings = &verification.findings, .lock = PTHREAD_MUTEX_INITIALIZER },
        .progress = { .listener = model->options->on_progress, .context = model->options->progress_context },
        .tally_lock = PTHREAD_MUTEX_INITIALIZER,
    };
    if (!verification.catalog)
        findings_add_error(&verification.findings, refusal, NULL, NULL);
    bool is_done = run_checks(&verification, &error) && fill_report(&verification, source, report, &error);
    return handle_publish_json(is_done ? report : NULL, &error, published);
}

char *ckptfs_verify(const char *source, const struct ckptfs_options *options, struct ckptfs_error *error)
{
    /* This view reads the optimizer's state and asks nothing of the base model. Only the catalog that comes
     * before it is wanted, so the view itself may fail. */
    struct ckptfs_options own = *options;
    own.view = CKPTFS_VIEW_OPTIMIZER;
    own.keeps_evidence = own.hides_other_views = true;
    own.is_served_lazily = false;
    own.average = NULL;

    if (options->wait_seconds > 0) /* for its waiting alone */
        ckptfs_close(ckptfs_open(source, options, error));

    struct error refusal = { 0 };
    CLEANUP(model_close) struct model model = { 0 };
    if (!model_open(&model, source, &own, &refusal) &&
        (refusal.kind == ERROR_USAGE || (own.device == CKPTFS_DEVICE_CUDA && !model.engine.gpu)))
        return handle_publish_json(NULL, &refusal, error);
    return verify_model(&model, source, &refusal, error);
}
