#include "model/resume/resume.h"

#include "container/json.h"
#include "model/adaptation.h"

#include <string.h>

const char *const trainer_file_names[TRAINER_FILE_COUNT] = { [TRAINER_STATE] = "trainer_state.json",
                                                             [TRAINER_RNG] = "rng_state.pth",
                                                             [TRAINER_SCALER] = "scaler.pt",
                                                             [TRAINER_SCHEDULER] = "scheduler.pt" };

void resume_open_sources(struct model *model)
{
    struct error ignored; /* only a view that needs the file fails for it */
    for (enum trainer_file kind = 0; kind < TRAINER_FILE_COUNT; kind++) {
        const char *path = folder_file(model->location.trail.items[0], trainer_file_names[kind]);
        if (path)
            model->trainer_files[kind] = file_open_to_serve(&model->files, path, &ignored);
    }
}

static bool check_source(const struct resume *resume)
{
    const struct model *model = resume->model;
    const char *format = model->trained->format, *trainer_state = trainer_file_names[TRAINER_STATE];
    if (!folder_file(resume->checkpoint, trainer_state))
        return error_set(resume->error, ERROR_UNSUPPORTED,
                         "has no %s, so transformers' Trainer cannot resume from it", trainer_state);
    if (strstr(format, " pipeline") || strstr(format, " MoE"))
        return error_set(resume->error, ERROR_UNSUPPORTED,
                         "under %s each rank has its own names for the parameters", format);
    if (model->options->strip_prefix)
        return error_set(resume->error, ERROR_UNSUPPORTED,
                         "--strip-prefix changes the names, and Trainer skips weights that it does not know");
    if (model->adapter && model->adapter->names.count > 1)
        return error_set(resume->error, ERROR_UNSUPPORTED, "holds several adapters");
    return view_check_state(model, resume->error);
}

bool resume_start(struct resume *resume, struct model *model, struct view_request *request,
                  struct error *error)
{
    resume->model = model;
    resume->request = request;
    resume->arena = &model->arena;
    resume->error = error;
    resume->checkpoint = model->location.trail.items[0];
    request->precision = (struct precision){ PRECISION_MASTER, DTYPE_NONE };
    /* Only a lone process reads rng_state.pth. The ranks' own files are left out: at a larger world size,
     * some ranks would find one and the others would not. */
    return check_source(resume) && resume_read_groups(resume) && resume_read_scheduler(resume) &&
           resume_pass_through(resume, TRAINER_STATE) && resume_pass_through(resume, TRAINER_RNG);
}

void resume_free(struct resume *resume)
{
    json_free(&resume->saved_settings);
    arena_destroy(&resume->scratch);
}

bool resume_find_file(struct resume *resume, enum trainer_file kind, const struct file **file)
{
    const char *path = folder_file(resume->checkpoint, trainer_file_names[kind]);
    if ((*file = resume->model->trainer_files[kind]))
        return file_check_downloaded(*file, resume->error);
    return !path || error_set(resume->error, ERROR_UNSUPPORTED,
                              "%s is unreadable, a broken link, or a link to an unrelated file", path);
}

bool resume_pass_through(struct resume *resume, enum trainer_file kind)
{
    const struct file *file;
    return resume_find_file(resume, kind, &file) &&
           (!file || node_add_source(resume->request->folder, trainer_file_names[kind], file, resume->arena,
                                     resume->error));
}

const struct array *resume_scalar(struct resume *resume, float value)
{
    struct array scalar = { .kind = ARRAY_MEMORY, .dtype = DTYPE_F32, .count = 1 };
    scalar.memory = arena_copy(resume->arena, &value, sizeof value, resume->error);
    return scalar.memory ? arena_copy(resume->arena, &scalar, sizeof scalar, resume->error) : NULL;
}
