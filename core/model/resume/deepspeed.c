/* resume/deepspeed: a universal checkpoint, for ZeRO's stages 1 to 3. It has no `latest`, so a config that
 * does not ask for load_universal fails at once. */
#include "model/resume/common_step.h"

#include "base/text.h"
#include "container/json.h"

#include <limits.h>
#include <string.h>

static const char layout_version[] = "0.19.6", shared_state_name[] = "optimizer_state.pt";
static const char *const setting_names[] = { "lr", "initial_lr", "betas", "eps", "weight_decay" };

/* DeepSpeed loads only what the optimizer holds. The script gives a frozen weight its value again. */
static bool check_no_buffers(const struct resume *resume)
{
    static const char *const parameter_names[] = { "*.weight", "*.bias", NULL };
    vector_each (each, &resume->model->trained->tensors) {
        const struct tensor *tensor = *each;
        if (tensor->group == NO_GROUP && !tensor->is_from_base &&
            !text_match_any(tensor->name, parameter_names))
            return error_set(resume->error, ERROR_UNSUPPORTED,
                             "%s may be a buffer that training changed, and DeepSpeed restores none from a "
                             "universal checkpoint",
                             tensor->name);
    }
    return true;
}

/* DeepSpeed drops them from the optimizer that it is given. */
static bool drop_empty_groups(struct resume *resume)
{
    size_t kept = 0;
    vector_each (group, &resume->groups)
        if (group->parameters.count)
            resume->groups.items[kept++] = *group;
    resume->groups.count = kept;
    return kept || error_set(resume->error, ERROR_UNSUPPORTED, "its optimizer has no parameters");
}

static bool check_parameter(const struct resume_parameter *parameter, struct error *error)
{
    static const char *const unusable[] = { "", ".", "..", "*/*", shared_state_name, NULL };
    const char *name = parameter->tensor->name;
    if (text_match_any(name, unusable) || strlen(name) > NAME_MAX)
        return error_set(error, ERROR_UNSUPPORTED, "no folder can be named after the parameter '%.300s'",
                         name);
    return parameter->state[ADAM_STEP] ||
           error_set(error, ERROR_UNSUPPORTED,
                     "%s never had a gradient, but DeepSpeed keeps one count of steps for all parameters",
                     name);
}

static bool add_parameter(struct node *zero, const struct resume_parameter *parameter,
                          struct tensor_archiver *in_dict, struct tensor_archiver *bare)
{
    const struct {
        const char *name;
        struct tensor_archiver *archiver;
        const struct array *values;
    } files[] = {
        { "fp32.pt", in_dict, parameter->tensor->values },
        { "exp_avg.pt", in_dict, parameter->state[ADAM_EXP_AVG] },
        { "exp_avg_sq.pt", in_dict, parameter->state[ADAM_EXP_AVG_SQ] },
        { "step.pt", bare, parameter->state[ADAM_STEP] },
    };
    const char *name = parameter->tensor->name;
    struct node *folder = node_add(zero, name, NODE_FOLDER, bare->arena, bare->error);
    for (size_t i = 0; folder && i < COUNT_OF(files); i++) {
        struct node *file = node_add(folder, files[i].name, NODE_FILE, bare->arena, bare->error);
        if (!tensor_archiver_append(files[i].archiver, file, files[i].values, name))
            return false;
    }
    return folder != NULL;
}

static bool add_parameters(struct resume *resume, struct node *zero)
{
    struct tensor_archiver bare = { .arena = resume->arena, .error = resume->error }, in_dict = bare;
    in_dict.key = "param";
    vector_each (group, &resume->groups)
        vector_each (parameter, &group->parameters)
            if (!check_parameter(parameter, resume->error) ||
                !add_parameter(zero, parameter, &in_dict, &bare))
                return false;
    return true;
}

static bool is_common_setting(const struct resume *resume, const char *key)
{
    const cJSON *first = json_get(resume->groups.items[0].settings, key);
    vector_each (group, &resume->groups)
        if (!cJSON_Compare(json_get(group->settings, key), first, true))
            return false;
    return true;
}

static void write_group(const struct resume *resume, struct pickle_writer *pickle, const cJSON *settings,
                        bool is_for_all_groups)
{
    pickle_begin(pickle, PICKLE_DICT);
    for (size_t i = 0; i < COUNT_OF(setting_names); i++) {
        const cJSON *setting = json_get(settings, setting_names[i]);
        if (!setting || (is_for_all_groups && !is_common_setting(resume, setting_names[i])))
            continue;
        pickle_text(pickle, setting_names[i]);
        pickle_json(pickle, setting);
    }
    /* torch's fused Adam needs its step on the GPU, where DeepSpeed does not move it. */
    pickle_text(pickle, "fused");
    pickle_none(pickle);
    pickle_end(pickle, PICKLE_DICT);
}

/* Stage 3 gives the first group's settings to every group, so it gets only those that all have in common.
 * It also gives one step object to every sub-group, each of which would add to a tensor; hence an integer. */
static void write_stage3_state(const struct resume *resume, struct pickle_writer *pickle,
                               const struct array *step)
{
    pickle_begin(pickle, PICKLE_DICT);
    pickle_text(pickle, "state");
    pickle_begin(pickle, PICKLE_LIST);
    pickle_begin(pickle, PICKLE_DICT);
    pickle_text(pickle, "step");
    pickle_lazy_integer(pickle, step);
    pickle_end(pickle, PICKLE_DICT);
    pickle_end(pickle, PICKLE_LIST);
    pickle_text(pickle, "param_groups");
    pickle_begin(pickle, PICKLE_LIST);
    write_group(resume, pickle, resume->groups.items[0].settings, true);
    pickle_end(pickle, PICKLE_LIST);
    pickle_end(pickle, PICKLE_DICT);
}

static bool add_shared_state(struct resume *resume, struct node *zero)
{
    CLEANUP(pickle_free) struct pickle_writer pickle = pickle_start(resume->arena, resume->error);
    const struct array *step = resume_common_step(resume);
    if (!step)
        return false;
    pickle_begin(&pickle, PICKLE_DICT);
    pickle_text(&pickle, "ds_version");
    pickle_text(&pickle, layout_version);
    pickle_text(&pickle, "param_groups");
    pickle_begin(&pickle, PICKLE_LIST);
    vector_each (group, &resume->groups)
        write_group(resume, &pickle, group->settings, false);
    pickle_none(&pickle); /* stops an optimizer with more groups, whose last ones would not be loaded */
    pickle_end(&pickle, PICKLE_LIST);
    /* Stage 3 cannot restore rates that differ, and without this key it fails. */
    if (is_common_setting(resume, "lr")) {
        pickle_text(&pickle, "optimizer_state_dict");
        write_stage3_state(resume, &pickle, step);
    }
    pickle_end(&pickle, PICKLE_DICT);
    return torch_archive_save(&pickle, zero, shared_state_name);
}

static bool add_model_file(struct resume *resume, struct node *tag, const char *name)
{
    CLEANUP(pickle_free) struct pickle_writer pickle = pickle_start(resume->arena, resume->error);
    pickle_begin(&pickle, PICKLE_DICT);
    pickle_text(&pickle, "module");
    pickle_begin(&pickle, PICKLE_DICT);
    pickle_end(&pickle, PICKLE_DICT);
    pickle_integer_item(&pickle, "global_steps", resume->model->trained->step);
    pickle_integer_item(&pickle, "skipped_steps", 0);
    pickle_integer_item(&pickle, "dp_world_size", 1);
    pickle_integer_item(&pickle, "mp_world_size", 1);
    pickle_text(&pickle, "lr_scheduler");
    /* DeepSpeed steps the scheduler of an optimizer from its config, which has one group. */
    if (!resume_write_scheduler(resume, &pickle, 1))
        return false;
    pickle_end(&pickle, PICKLE_DICT);
    return torch_archive_save(&pickle, tag, name);
}

static bool add_tag(struct resume *resume)
{
    struct arena *arena = resume->arena;
    struct error *error = resume->error;
    int64_t step = resume->model->trained->step;
    if (step < 0)
        return error_set(error, ERROR_UNSUPPORTED, "does not record its step");
    const char *name = arena_format(arena, error, "global_step%" PRId64, step);
    struct node *tag = node_add(resume->request->folder, name, NODE_FOLDER, arena, error);
    struct node *zero = tag ? node_add(tag, "zero", NODE_FOLDER, arena, error) : NULL;
    return zero && add_parameters(resume, zero) && add_shared_state(resume, zero) &&
           add_model_file(resume, tag, "mp_rank_00_model_states.pt") &&
           add_model_file(resume, tag, "zero_pp_rank_0_mp_rank_00_model_states.pt") &&
           node_add_text(resume->request->folder, "latest_universal", name, arena, error);
}

bool view_resume_deepspeed(struct model *model, struct view_request *request, struct error *error)
{
    CLEANUP(resume_free) struct resume resume = { 0 };
    return resume_start(&resume, model, request, error) && check_no_buffers(&resume) &&
           resume_split_group(&resume) && drop_empty_groups(&resume) &&
           (request->shown = view_cast(request, model->trained, error)) && add_tag(&resume) &&
           (resume_has_deepspeed_scheduler(&resume) || resume_add_scheduler(&resume));
}
