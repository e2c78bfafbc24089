/* The state of the learning rate's scheduler. Without it, Trainer skips the optimizer's too. */
#include "model/resume/resume.h"

#include "base/text.h"
#include "container/torch_file.h"

/* A scheduler that DeepSpeed steps is saved in its model file, and Trainer then writes no scheduler.pt. */
bool resume_read_scheduler(struct resume *resume)
{
    const struct file *own;
    if (!resume_find_file(resume, TRAINER_SCHEDULER, &own))
        return false;
    const struct folder_entry *model_file =
        folder_match(resume->model->location.shards, "*mp_rank_00_model_states.pt");
    struct torch_file file = { 0 };
    if ((own || model_file) &&
        !torch_file_open(&file, &resume->model->files, own ? own->path : model_file->path, &resume->scratch,
                         resume->error))
        return false;
    resume->scheduler = own ? file.root : value_get(file.root, "lr_scheduler");
    return value_is_dict(resume->scheduler) ||
           error_set(resume->error, ERROR_UNSUPPORTED,
                     "has no scheduler's state, as in %s, without which Trainer skips the optimizer's",
                     trainer_file_names[TRAINER_SCHEDULER]);
}

bool resume_has_deepspeed_scheduler(const struct resume *resume)
{
    return value_get(resume->scheduler, "last_batch_iteration") != NULL;
}

static bool is_per_group(const struct resume *resume, const struct value *key, const struct value *item)
{
    static const char *const keys[] = { "*_lrs", "_last_lr", "lr_lambdas", NULL };
    return text_match_any(value_text(key), keys) &&
           value_length(item) == resume->model->trained->groups.count;
}

bool resume_write_scheduler(struct resume *resume, struct pickle_writer *pickle, size_t group_count)
{
    pickle_begin(pickle, PICKLE_DICT);
    for (size_t i = 0; i < value_pairs(resume->scheduler); i++) {
        const struct value *key = value_key(resume->scheduler, i), *item = value_item(resume->scheduler, i);
        pickle_value(pickle, key);
        if (!is_per_group(resume, key, item)) {
            pickle_value(pickle, item);
            continue;
        }
        pickle_begin(pickle, PICKLE_LIST);
        for (size_t group = 0; group < group_count; group++)
            pickle_value(pickle, value_at(item, resume->groups.items[group].source));
        pickle_end(pickle, PICKLE_LIST);
    }
    pickle_end(pickle, PICKLE_DICT);
    return !pickle->out.has_failed || error_prefix(resume->error, "the scheduler's state");
}

static bool are_groups_as_saved(const struct resume *resume)
{
    for (size_t i = 0; i < resume->groups.count; i++)
        if (resume->groups.items[i].source != i)
            return false;
    return resume->groups.count == resume->model->trained->groups.count;
}

bool resume_add_scheduler(struct resume *resume)
{
    if (resume->model->trainer_files[TRAINER_SCHEDULER] && are_groups_as_saved(resume))
        return resume_pass_through(resume, TRAINER_SCHEDULER);
    CLEANUP(pickle_free) struct pickle_writer pickle = pickle_start(resume->arena, resume->error);
    return resume_write_scheduler(resume, &pickle, resume->groups.count) &&
           torch_archive_save(&pickle, resume->request->folder, trainer_file_names[TRAINER_SCHEDULER]);
}
