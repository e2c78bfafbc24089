/* resume/fsdp: the files of FULL_STATE_DICT and of SHARDED_STATE_DICT, of which Trainer reads its own. */
#include "model/resume/resume.h"

#include "view/dcp_writer.h"

/* With PEFT, only the adapter is loaded, under the names that it has in PEFT's own file. */
static bool choose_weights(struct resume *resume)
{
    struct model *model = resume->model;
    struct view_request *request = resume->request, adapter = { .precision = request->precision };
    if (!model->adapter)
        request->shown = view_cast(request, model->trained, resume->error);
    else if ((adapter.folder = node_add(NULL, "", NODE_FOLDER, resume->arena, resume->error)) &&
             view_adapter(model, &adapter, resume->error))
        request->shown = adapter.shown;
    return request->shown != NULL;
}

/* FSDP2 refuses a parameter without state, so it gets the one that Adam would start it with. */
static bool start_state(struct resume *resume, struct resume_parameter *parameter)
{
    const struct shape *shape = &parameter->tensor->values->shape, strides = { .rank = shape->rank };
    const struct array *zero = parameter->state[ADAM_STEP] = resume_scalar(resume, 0);
    const struct array *zeros = array_view(zero, shape, &strides, 0, resume->arena, resume->error);
    parameter->state[ADAM_EXP_AVG] = parameter->state[ADAM_EXP_AVG_SQ] = zeros;
    return zeros != NULL;
}

static bool start_missing_states(struct resume *resume)
{
    vector_each (group, &resume->groups)
        vector_each (parameter, &group->parameters)
            if (!parameter->state[ADAM_STEP] && !start_state(resume, parameter))
                return false;
    return true;
}

static bool add_full_model(struct resume *resume)
{
    CLEANUP(pickle_free) struct pickle_writer pickle = pickle_start(resume->arena, resume->error);
    pickle_begin(&pickle, PICKLE_DICT);
    vector_each (tensor, &resume->request->shown->tensors) {
        pickle_text(&pickle, (*tensor)->name);
        pickle_tensor(&pickle, (*tensor)->values);
    }
    pickle_end(&pickle, PICKLE_DICT);
    return torch_archive_save(&pickle, resume->request->folder, "pytorch_model_fsdp.bin");
}

static bool add_sharded_model(struct resume *resume)
{
    CLEANUP(dcp_writer_free) struct dcp_writer dcp = { 0 };
    if (!dcp_writer_start(&dcp, resume->request->folder, "pytorch_model_fsdp_0", resume->arena,
                          resume->error))
        return false;
    vector_each (tensor, &resume->request->shown->tensors) {
        struct dcp_path path = { .parts = { "model", (*tensor)->name } };
        if (!dcp_writer_add_tensor(&dcp, path, (*tensor)->values, (*tensor)->name))
            return false;
    }
    return dcp_writer_finish(&dcp);
}

/* Adds one of a group's settings, or its parameters' names if `setting` is NULL. */
static bool add_group_item(struct resume *resume, struct dcp_writer *dcp, const struct resume_group *group,
                           const cJSON *setting)
{
    CLEANUP(pickle_free) struct pickle_writer pickle = pickle_start(resume->arena, resume->error);
    CLEANUP(splice_free) struct splice archive = { .arena = resume->arena, .error = resume->error };
    const char *number = arena_format(&resume->scratch, resume->error, "%td", group - resume->groups.items);
    struct dcp_path path = { { "optimizer", "param_groups", number, setting ? setting->string : "params" },
                             .list_part = 2 };
    if (setting)
        pickle_json(&pickle, setting);
    else
        resume_write_names(group, &pickle);
    torch_archive_write(&archive, &pickle);
    return number && dcp_writer_add_archive(dcp, path, &archive);
}

static bool add_group(struct resume *resume, struct dcp_writer *dcp, const struct resume_group *group)
{
    const cJSON *setting;
    vector_each (parameter, &group->parameters)
        for (int kind = 0; kind < ADAM_STATE_COUNT; kind++) {
            const char *name = parameter->tensor->name;
            struct dcp_path path = { .parts = { "optimizer", "state", name, adam_state_names[kind] } };
            if (!dcp_writer_add_tensor(dcp, path, parameter->state[kind], name))
                return false;
        }
    cJSON_ArrayForEach (setting, group->settings)
        if (!add_group_item(resume, dcp, group, setting))
            return false;
    return add_group_item(resume, dcp, group, NULL);
}

/* Under FSDP1, accelerate asks only for what a new optimizer has, which is no moments. But DCP first looks
 * for a dict without tensors as one item, as torch 2.3 saved it, and so it finds the whole state there. */
static bool add_optimizers(struct resume *resume)
{
    CLEANUP(pickle_free) struct pickle_writer pickle = pickle_start(resume->arena, resume->error);
    CLEANUP(splice_free) struct splice whole = { .arena = resume->arena, .error = resume->error };
    CLEANUP(dcp_writer_free) struct dcp_writer dcp = { 0 };
    resume_write_optimizer(resume, &pickle, true);
    torch_archive_write(&whole, &pickle);
    if (!splice_save(&whole, resume->request->folder, "optimizer.bin") ||
        !dcp_writer_start(&dcp, resume->request->folder, "optimizer_0", resume->arena, resume->error))
        return false;
    vector_each (group, &resume->groups)
        if (!add_group(resume, &dcp, group))
            return false;
    return dcp_writer_add_archive(&dcp, (struct dcp_path){ .parts = { "optimizer" } }, &whole) &&
           dcp_writer_finish(&dcp);
}

bool view_resume_fsdp(struct model *model, struct view_request *request, struct error *error)
{
    CLEANUP(resume_free) struct resume resume = { 0 };
    return resume_start(&resume, model, request, error) && resume_split_group(&resume) &&
           resume_prepare_for_torch(&resume) && choose_weights(&resume) && start_missing_states(&resume) &&
           add_full_model(&resume) && add_sharded_model(&resume) && add_optimizers(&resume);
}
