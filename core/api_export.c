/* The public interface to export. */
#include "export/export.h"
#include "handle.h"

#include <stdlib.h>

static bool add_sources(struct export_job *job, const struct model *model, struct arena *arena,
                        struct error *error)
{
    const struct location *location = &model->location;
    const struct folder *folder = location->trail.items[0];
    for (const struct file *file = model->files.files; file; file = file->next)
        if (!vector_push(arena, &job->files, file, error))
            return false;
    /* A lone file's folder is just where the user keeps it. */
    if (location->is_file)
        return vector_push(arena, &job->sources, location->shards->entries.items[0].path, error);
    vector_each (path, &folder->other_paths)
        if (!vector_push(arena, &job->sources, *path, error))
            return false;
    return vector_push(arena, &job->sources, folder->path, error);
}

static bool plan_job(struct export_job *job, struct ckptfs *checkpoint, struct arena *arena,
                     struct error *error)
{
    struct model *model = &checkpoint->model;
    enum ckptfs_view view = checkpoint->options.view;
    if (checkpoint->run.path)
        return error_set(error, ERROR_USAGE, "a run that is served lazily cannot be exported");
    *job = (struct export_job){
        .engine = &model->engine,
        .root = model->root,
        .options = &checkpoint->options,
        .readable = model->readable,
        .has_step_counts = view >= CKPTFS_VIEW_OPTIMIZER && view <= CKPTFS_VIEW_RESUME_DEEPSPEED,
        .is_interrupted = &checkpoint->is_interrupted,
    };
    pthread_mutex_lock(&model->files.lock);
    bool is_added = add_sources(job, model, arena, error);
    pthread_mutex_unlock(&model->files.lock);
    for (size_t i = 0; is_added && i < model->earlier_count; i++)
        is_added = add_sources(job, &model->earlier[i], arena, error);
    if (is_added && job->files.count)
        qsort(job->files.items, job->files.count, sizeof *job->files.items, export_compare_files);
    return is_added;
}

bool ckptfs_export(struct ckptfs *checkpoint, const char *folder, struct ckptfs_error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct error failure = { 0 };
    struct export_job job;
    return (plan_job(&job, checkpoint, &scratch, &failure) && export_folder(&job, folder, &failure)) ||
           handle_publish(&failure, error);
}

bool ckptfs_export_share(struct ckptfs *checkpoint, const char *folder, bool *is_complete,
                         struct ckptfs_error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct error failure = { 0 };
    struct export_job job;
    *is_complete = false;
    return (plan_job(&job, checkpoint, &scratch, &failure) &&
            export_share(&job, folder, is_complete, &failure)) ||
           handle_publish(&failure, error);
}

void ckptfs_interrupt(struct ckptfs *checkpoint)
{
    checkpoint->is_interrupted = true;
}
