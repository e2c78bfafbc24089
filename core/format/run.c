/* A training run's output folder: which entries are checkpoints, and which is the latest or the best. */
#include "format/locate.h"

#include "base/text.h"
#include "container/json.h"
#include "io/path.h"

bool run_checkpoint_step(const struct folder_entry *entry, uint64_t *step)
{
    static const char *const folders[] = { "checkpoint-#", "checkpoint_#",  "step-#",
                                           "step_#",       "global_step_#", "iter_#" };
    for (size_t i = 0; entry->is_folder && i < COUNT_OF(folders); i++)
        if (text_match(entry->name, folders[i], step))
            return true;
    return text_match(entry->name, "*step=#.ckpt", step);
}

const char *run_latest(const struct folder *run, struct file_set *files, struct arena *arena,
                       struct error *error)
{
    /* Megatron and verl write a tracker after each save, so a later folder may be unfinished. */
    const char *tracker = folder_file(run, "latest_checkpointed_iteration.txt"), *latest = NULL;
    const char *word = tracker ? locate_read_word(tracker, files, arena, error) : NULL;
    uint64_t step, tracked = 0, highest = 0;
    if (tracker && (!word || folder_subfolder(run, word)))
        return word;
    bool is_tracked = text_match(word, "#", &tracked);
    vector_each (entry, &run->entries)
        if (run_checkpoint_step(entry, &step) &&
            (tracker ? is_tracked && step == tracked : step >= highest)) {
            latest = entry->name;
            highest = step;
        }
    if (latest)
        return latest;
    error_set(error, ERROR_INCOMPLETE, "%s: names %s, which has no folder", tracker ? tracker : run->path,
              word ? word : "no checkpoint");
    error_hint(error, "Pick a checkpoint with --tag.");
    return NULL;
}

const char *run_best(const struct folder *run, struct file_set *files, struct arena *arena,
                     struct error *error)
{
    const char *latest = run_latest(run, files, arena, error);
    const char *path =
        latest ? arena_format(arena, error, "%s/%s/trainer_state.json", run->path, latest) : NULL;
    CLEANUP(json_free) cJSON *state = path ? json_load(files, path, error) : NULL;
    if (!state)
        return NULL;
    const char *recorded = json_text(state, "best_model_checkpoint");
    int64_t best_step = json_integer(json_get(state, "best_global_step"), -1);
    uint64_t step;
    vector_each (entry, &run->entries)
        if (run_checkpoint_step(entry, &step) &&
            (recorded ? text_equals(entry->name, path_name(recorded)) : step == (uint64_t)best_step))
            return entry->name;
    return error_null(error, ERROR_UNSUPPORTED, "%s: names no best checkpoint that the run still has", path);
}
