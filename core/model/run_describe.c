/* The list of a run's checkpoints that `ckptfs info` shows. */
#include "model/run_view.h"

#include "base/text.h"
#include "container/json.h"

#include <math.h>

enum { MOST_LEVELS = 6 };

struct lister {
    const struct ckptfs_options *options;
    const struct run_checkpoint *latest, *best;
    const cJSON *log; /* Trainer's log_history, or NULL */
    const char *metric;
    struct error *error;
};

/* The state does not name the metric that chooses the best checkpoint, but it has its value. */
static const char *choose_metric(const cJSON *state)
{
    double best = json_real(json_get(state, "best_metric"), NAN);
    const char *fallback = NULL;
    const cJSON *record, *value;
    cJSON_ArrayForEach (record, json_get(state, "log_history")) {
        cJSON_ArrayForEach (value, record)
            if (text_after(value->string, "eval_") && json_real(value, NAN) == best)
                return value->string;
        if (json_get(record, "eval_loss"))
            fallback = "eval_loss";
        else if (!fallback && json_get(record, "loss"))
            fallback = "loss";
    }
    return fallback;
}

static cJSON *create_metric(const struct lister *lister, int64_t step)
{
    const cJSON *record;
    if (!lister->metric || step == NO_STEP)
        return cJSON_CreateNull();
    cJSON_ArrayForEach (record, lister->log) {
        if (json_integer(json_get(record, "step"), NO_STEP) != step)
            continue;
        double value = json_real(json_get(record, lister->metric), NAN);
        if (isfinite(value))
            return json_create_real(value);
    }
    return cJSON_CreateNull();
}

/* A link to a folder is not followed below the top, so that none can lead in a circle. */
static uint64_t bytes_on_disk(const char *path, unsigned level)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct error ignored;
    struct stat status;
    if (stat(path, &status) != 0)
        return 0;
    if (!S_ISDIR(status.st_mode))
        return (uint64_t)status.st_size;
    if (level == MOST_LEVELS || (level && (lstat(path, &status) != 0 || S_ISLNK(status.st_mode))))
        return 0;
    const struct folder *folder = folder_open(path, &scratch, &ignored);
    uint64_t total = 0;
    for (size_t i = 0; folder && i < folder->entries.count; i++)
        total += bytes_on_disk(folder->entries.items[i].path, level + 1);
    return total;
}

static const char *find_state(const struct lister *lister, const struct run_checkpoint *checkpoint,
                              int64_t *step, struct error *reason)
{
    if (checkpoint->state == RUN_UNFINISHED)
        return "unfinished";
    if (run_try_opening(checkpoint->entry->path, lister->options, step, reason))
        return "whole";
    return checkpoint->state == RUN_UNPROVEN && reason->kind == ERROR_INCOMPLETE ? "unfinished"
                                                                                 : "unreadable";
}

static bool add_checkpoint(cJSON *list, const struct lister *lister, const struct run_checkpoint *checkpoint)
{
    struct error reason = { 0 }, *error = lister->error;
    int64_t recorded_step = NO_STEP;
    const char *state = find_state(lister, checkpoint, &recorded_step, &reason);
    int64_t step = checkpoint->step != NO_STEP ? checkpoint->step : recorded_step;
    cJSON *entry = cJSON_CreateObject();
    return json_append(list, entry, error) &&
           json_add(entry, "name", json_create_text(checkpoint->entry->name), error) &&
           json_add(entry, "step", step == NO_STEP ? cJSON_CreateNull() : json_create_integer(step), error) &&
           json_add(entry, "metric", create_metric(lister, step), error) &&
           json_add(entry, "bytes", json_create_integer((int64_t)bytes_on_disk(checkpoint->entry->path, 0)),
                    error) &&
           json_add(entry, "state", json_create_text(state), error) &&
           (text_equals(state, "whole") || !reason.kind ||
            json_add(entry, "reason", json_create_text(reason.message), error)) &&
           json_add(entry, "is_latest", cJSON_CreateBool(checkpoint == lister->latest), error) &&
           json_add(entry, "is_best", cJSON_CreateBool(checkpoint == lister->best), error);
}

bool run_describe(cJSON *info, const struct folder *run, const struct ckptfs_options *options,
                  struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct error ignored; /* only Trainer keeps a log in its checkpoints */
    struct run_survey survey;
    if (!run_survey(run, &survey, &scratch, error))
        return false;
    const struct run_checkpoint *latest = run_survey_latest(&survey);
    CLEANUP(json_free) cJSON *state = latest ? run_load_state(latest, &ignored) : NULL;
    struct lister lister = { .options = options,
                             .latest = latest,
                             .best = run_survey_best(&survey, state),
                             .log = json_get(state, "log_history"),
                             .metric = choose_metric(state),
                             .error = error };
    cJSON *list = NULL;
    if (!json_add(info, "metric", json_create_text(lister.metric), error) ||
        !json_add(info, "checkpoints", list = cJSON_CreateArray(), error))
        return false;
    vector_each (checkpoint, &survey.checkpoints)
        if (!add_checkpoint(list, &lister, checkpoint))
            return false;
    return true;
}
