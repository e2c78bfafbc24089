/* A training run's output folder: which entries are checkpoints, and which is the latest or the best. */
#include "format/run.h"

#include "base/parallel.h"
#include "base/text.h"
#include "container/json.h"
#include "io/pace.h"
#include "io/path.h"

#include <stdlib.h>
#include <string.h>

enum { CHECKPOINTS_PER_THREAD = 64, MOST_SAVES_AT_ONCE = 2 };

static const char *const lightning_last[] = { "last.ckpt", "last-v#.ckpt", NULL };

bool run_checkpoint_step(const struct folder_entry *entry, uint64_t *step)
{
    static const char *const folders[] = { "checkpoint-#", "checkpoint_#",  "step-#",
                                           "step_#",       "global_step_#", "iter_#" };
    for (size_t i = 0; entry->is_folder && i < COUNT_OF(folders); i++)
        if (text_match(entry->name, folders[i], step))
            return true;
    return text_match(entry->name, "*step=#*.ckpt", step);
}

bool run_probe(const struct folder *folder)
{
    uint64_t step;
    size_t lightning_count = 0;
    bool has_last = false;
    vector_each (entry, &folder->entries) {
        if (run_checkpoint_step(entry, &step) || text_match(entry->name, "*epoch=#*.ckpt", NULL))
            return true;
        lightning_count += text_ends_with(entry->name, ".ckpt");
        has_last |= text_match_any(entry->name, lightning_last);
    }
    return (has_last && lightning_count > 1) || folder_file(folder, RUN_TRACKER);
}

bool run_probe_logs(const struct folder *folder)
{
    static const char *const logs[] = { "runs", "wandb", "tensorboard", "events.out.tfevents.*", NULL };
    vector_each (entry, &folder->entries)
        if (text_match_any(entry->name, logs))
            return true;
    return false;
}

/* One that cannot be read is passed over here: the checkpoints still speak for themselves. */
static void read_pointer(const struct folder *run, struct run_survey *survey, struct arena *arena)
{
    const char *tracker = folder_file(run, RUN_TRACKER),
               *path = tracker ? tracker : folder_file(run, "latest");
    struct error ignored;
    uint64_t step;
    CLEANUP(file_set_destroy) struct file_set files;
    file_set_init(&files);
    const char *word = path ? locate_read_word(path, &files, arena, &ignored) : NULL;
    survey->named = word ? path_name(word) : NULL;
    survey->is_in_flux = tracker && !(word && *word) && pace_is_recent(files.newest, RUN_SETTLING_SECONDS);
    if (tracker && text_match(word, "#", &step) && step <= INT64_MAX)
        survey->tracked_step = (int64_t)step;
}

static int64_t step_in_name(const struct folder_entry *entry)
{
    uint64_t step;
    bool has_step = run_checkpoint_step(entry, &step) || text_match(entry->name, "global_step#", &step);
    return has_step && step <= INT64_MAX ? (int64_t)step : NO_STEP;
}

static bool inspect_job(void *context, size_t index, struct error *error)
{
    struct run_survey *survey = context;
    (void)error;
    run_inspect(&survey->checkpoints.items[index], survey->tracked_step);
    return true;
}

static double saved_at(const struct run_checkpoint *checkpoint)
{
    return pace_seconds(checkpoint->status.st_mtim);
}

static int compare_age(const void *a, const void *b)
{
    const struct run_checkpoint *first = a, *second = b;
    if (first->step != second->step)
        return first->step < second->step ? -1 : 1;
    if (saved_at(first) != saved_at(second))
        return saved_at(first) < saved_at(second) ? -1 : 1;
    return strverscmp(first->entry->name, second->entry->name);
}

/* Where one checkpoint has its trainer's mark, all should. Where none has, a later save vouches for it. */
static void judge_by_neighbours(struct run_survey *survey)
{
    bool has_marks = false;
    vector_each (checkpoint, &survey->checkpoints)
        has_marks |= checkpoint->marked_at.tv_sec != 0;
    size_t later = survey->checkpoints.count;
    vector_each (checkpoint, &survey->checkpoints) {
        later--;
        if (checkpoint->state != RUN_UNPROVEN)
            continue;
        if (has_marks && !checkpoint->is_deepspeed)
            checkpoint->state = RUN_UNFINISHED;
        else if (later >= MOST_SAVES_AT_ONCE && checkpoint->step != NO_STEP)
            checkpoint->state = RUN_WHOLE;
    }
}

bool run_survey(const struct folder *run, struct run_survey *survey, struct arena *arena, struct error *error)
{
    *survey = (struct run_survey){ .tracked_step = NO_STEP };
    read_pointer(run, survey, arena);
    vector_each (entry, &run->entries) {
        struct run_checkpoint candidate = { .entry = entry, .step = step_in_name(entry) };
        if ((entry->is_folder || run_names_checkpoint(entry)) &&
            !vector_push(arena, &survey->checkpoints, candidate, error))
            return false;
    }
    size_t count = survey->checkpoints.count, kept = 0;
    if (!parallel_run(count, (unsigned)min_u64(1 + count / CHECKPOINTS_PER_THREAD, IO_THREADS), inspect_job,
                      survey, error))
        return false;
    vector_each (checkpoint, &survey->checkpoints)
        if (checkpoint->status.st_mode)
            survey->checkpoints.items[kept++] = *checkpoint;
    survey->checkpoints.count = kept;
    if (kept)
        qsort(survey->checkpoints.items, kept, sizeof *survey->checkpoints.items, compare_age);
    judge_by_neighbours(survey);
    return true;
}

const struct run_checkpoint *run_survey_latest(const struct run_survey *survey)
{
    const struct run_checkpoint *highest = NULL, *last = NULL;
    vector_each (checkpoint, &survey->checkpoints) {
        if (checkpoint->state == RUN_UNFINISHED)
            continue;
        if (text_equals(checkpoint->entry->name, survey->named))
            return checkpoint;
        highest = checkpoint;
        if (text_match_any(checkpoint->entry->name, lightning_last))
            last = checkpoint;
    }
    return last && saved_at(last) >= saved_at(highest) ? last : highest;
}

const struct run_checkpoint *run_survey_best(const struct run_survey *survey, const cJSON *state)
{
    const char *recorded = json_text(state, "best_model_checkpoint");
    int64_t step = json_integer(json_get(state, "best_global_step"), NO_STEP);
    vector_each (checkpoint, &survey->checkpoints)
        if (checkpoint->state != RUN_UNFINISHED &&
            (recorded ? text_equals(checkpoint->entry->name, path_name(recorded))
                      : step != NO_STEP && checkpoint->step == step))
            return checkpoint;
    return NULL;
}

cJSON *run_load_state(const struct run_checkpoint *checkpoint, struct error *error)
{
    CLEANUP(file_set_destroy) struct file_set files;
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    file_set_init(&files);
    const char *path = path_join(checkpoint->entry->path, "trainer_state.json", &scratch, error);
    return path ? json_load(&files, path, error) : NULL;
}

static const char *tracked_checkpoint(const struct folder *run, const char *tracker, struct file_set *files,
                                      struct arena *arena, struct error *error)
{
    const char *word = locate_read_word(tracker, files, arena, error);
    uint64_t step, tracked;
    if (!word || folder_subfolder(run, word))
        return word;
    vector_each (entry, &run->entries)
        if (text_match(word, "#", &tracked) && run_checkpoint_step(entry, &step) && step == tracked)
            return entry->name;
    error_set(error, ERROR_INCOMPLETE, "%s: names %s, which has no folder", tracker, word);
    error_hint(error, "Pick a checkpoint with --tag.");
    return NULL;
}

/* Where none is known to be whole, opening the newest either works or says what it lacks. */
static const struct run_checkpoint *find_latest(const struct folder *run, struct run_survey *survey,
                                                struct arena *arena, struct error *error)
{
    if (!run_survey(run, survey, arena, error))
        return NULL;
    const struct run_checkpoint *latest = run_survey_latest(survey);
    if (latest || survey->checkpoints.count)
        return latest ? latest : &survey->checkpoints.items[survey->checkpoints.count - 1];
    error_set(error, ERROR_INCOMPLETE, "%s: is a run that has no checkpoint yet", run->path);
    error_hint(error, "Try again after its first save, or give --wait SECONDS.");
    return NULL;
}

const char *run_latest(const struct folder *run, struct file_set *files, struct arena *arena,
                       struct error *error)
{
    const char *tracker = folder_file(run, RUN_TRACKER);
    if (tracker)
        return tracked_checkpoint(run, tracker, files, arena, error);
    struct run_survey survey;
    const struct run_checkpoint *latest = find_latest(run, &survey, arena, error);
    return latest ? latest->entry->name : NULL;
}

const char *run_best(const struct folder *run, struct arena *arena, struct error *error)
{
    struct run_survey survey;
    const struct run_checkpoint *latest = find_latest(run, &survey, arena, error);
    if (!latest)
        return NULL;
    CLEANUP(json_free) cJSON *state = run_load_state(latest, error);
    if (!state)
        return NULL;
    const struct run_checkpoint *best = run_survey_best(&survey, state);
    if (best)
        return best->entry->name;
    return error_null(error, ERROR_UNSUPPORTED,
                      "%s/trainer_state.json: names no best checkpoint that the run still has",
                      latest->entry->path);
}
