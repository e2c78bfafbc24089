/* The public interface to export. */
#include "export/export.h"
#include "handle.h"

bool ckptfs_export(struct ckptfs *checkpoint, const char *folder, struct ckptfs_error *error)
{
    struct error failure = { 0 };
    const struct model *model = &checkpoint->model;
    if (checkpoint->run.path)
        return error_set(&failure, ERROR_USAGE, "a run that is served lazily cannot be exported") ||
               handle_publish(&failure, error);
    /* A lone file's folder is just where the user keeps it. */
    struct export_job job = { &model->engine, model->root,
                              model->location.is_file ? NULL : model->location.trail.items[0]->path,
                              model->readable, &checkpoint->is_interrupted };
    return export_folder(&job, folder, &failure) || handle_publish(&failure, error);
}

void ckptfs_interrupt(struct ckptfs *checkpoint)
{
    checkpoint->is_interrupted = true;
}
