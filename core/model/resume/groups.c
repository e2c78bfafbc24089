/* The optimizer's groups as it was saved, and as the optimizer that resumes will have them. */
#include "model/resume/resume.h"

#include "base/text.h"
#include "container/json.h"

#include <stdlib.h>
#include <string.h>

const char *const adam_state_names[ADAM_STATE_COUNT] = { "step", "exp_avg", "exp_avg_sq" };

static bool add_group(struct resume *resume, size_t index)
{
    static const char *const needed[] = { "lr", "betas", "eps", "weight_decay" };
    const char *text = resume->model->trained->groups.items[index];
    struct resume_group group = { .source = index,
                                  .settings = json_parse(text, strlen(text), resume->error) };
    if (!group.settings || !json_append(resume->saved_settings, group.settings, resume->error))
        return false;
    for (size_t i = 0; i < COUNT_OF(needed); i++) {
        const cJSON *setting = json_get(group.settings, needed[i]);
        if (!setting || cJSON_IsNull(setting))
            return error_set(resume->error, ERROR_UNSUPPORTED,
                             "the optimizer's group %zu does not record Adam's %s", index, needed[i]);
    }
    return vector_push(&resume->scratch, &resume->groups, group, resume->error);
}

static const struct array *find_step(struct resume *resume, const struct tensor *tensor)
{
    const struct array *saved = tensor->state->step_tensor;
    if (tensor->state->step != NO_STEP)
        return resume_scalar(resume, (float)tensor->state->step);
    if (!saved || saved->count != 1 || !dtype_is_castable(saved->dtype))
        return error_null(resume->error, ERROR_UNSUPPORTED, "the optimizer records no usable step for %s",
                          tensor->name);
    return array_cast(array_range(saved, 0, &(struct shape){ 0 }, resume->arena, resume->error), DTYPE_F32,
                      resume->arena, resume->error);
}

static bool read_state(struct resume *resume, struct resume_parameter *parameter)
{
    const struct tensor *tensor = parameter->tensor;
    if (!tensor->state)
        return tensor->is_own_parameter ||
               error_set(resume->error, ERROR_UNSUPPORTED, "the optimizer knows %s only by a tied name",
                         tensor->name);
    for (int kind = ADAM_EXP_AVG; kind < ADAM_STATE_COUNT; kind++)
        if (!(parameter->state[kind] = tensor_moment(tensor, adam_state_names[kind])) ||
            tensor->state->moments.count != ADAM_STATE_COUNT - ADAM_EXP_AVG)
            return error_set(resume->error, ERROR_UNSUPPORTED,
                             "the optimizer's state of %s is not Adam's exp_avg and exp_avg_sq",
                             tensor->name);
    return (parameter->state[ADAM_STEP] = find_step(resume, tensor)) != NULL;
}

static bool add_parameter(struct resume *resume, const struct tensor *tensor, size_t index)
{
    struct resume_parameter parameter = { .tensor = tensor, .catalog_index = index };
    if (tensor->tied_to || (tensor->group == NO_GROUP && !tensor->state))
        return true;
    if ((size_t)tensor->group >= resume->groups.count)
        return error_set(resume->error, ERROR_UNSUPPORTED, "does not record the optimizer's group of %s",
                         tensor->name);
    return read_state(resume, &parameter) &&
           vector_push(&resume->scratch, &resume->groups.items[tensor->group].parameters, parameter,
                       resume->error);
}

static int compare_parameters(const void *a, const void *b)
{
    const struct resume_parameter *x = a, *y = b;
    if (x->module_index != y->module_index)
        return x->module_index < y->module_index ? -1 : 1;
    if (x->tensor->position != y->tensor->position)
        return x->tensor->position < y->tensor->position ? -1 : 1;
    return (x->catalog_index > y->catalog_index) - (x->catalog_index < y->catalog_index);
}

static void sort_group(struct resume_group *group)
{
    if (group->parameters.count)
        qsort(group->parameters.items, group->parameters.count, sizeof *group->parameters.items,
              compare_parameters);
}

bool resume_read_groups(struct resume *resume)
{
    const struct catalog *trained = resume->model->trained;
    resume->saved_settings = cJSON_CreateArray();
    for (size_t i = 0; i < trained->groups.count; i++)
        if (!add_group(resume, i))
            return false;
    for (size_t i = 0; i < trained->tensors.count; i++)
        if (!add_parameter(resume, trained->tensors.items[i], i))
            return false;
    vector_each (group, &resume->groups)
        sort_group(group);
    return resume->groups.count || error_set(resume->error, ERROR_UNSUPPORTED, "records no optimizer groups");
}

/* Trainer also exempts the class nn.LayerNorm, which no file records. Missing one makes the groups' sizes
 * wrong, which torch refuses. */
static bool is_exempt_from_decay(const struct tensor *tensor)
{
    static const char *const anywhere[] = { "bias", "layernorm", "rmsnorm", ".norm.", "_norm." };
    for (size_t i = 0; i < COUNT_OF(anywhere); i++)
        if (strcasestr(tensor->name, anywhere[i]))
            return true;
    return text_after(tensor->name, "norm.") || text_ends_with(tensor->name, ".norm") ||
           text_ends_with(tensor->name, "_norm");
}

static bool has_one_group(const struct resume *resume)
{
    return resume->groups.count == 1 ||
           (resume->groups.count == 2 && !resume->groups.items[1].parameters.count);
}

bool resume_split_group(struct resume *resume)
{
    if (!has_one_group(resume))
        return true;
    struct resume_group whole = resume->groups.items[0];
    struct resume_group halves[2] = { { .source = whole.source, .settings = whole.settings } };
    halves[1] = halves[0];
    vector_each (parameter, &whole.parameters) {
        struct resume_group *half = &halves[is_exempt_from_decay(parameter->tensor)];
        if (!vector_push(&resume->scratch, &half->parameters, *parameter, resume->error))
            return false;
    }
    resume->groups.count = 0;
    return vector_push(&resume->scratch, &resume->groups, halves[0], resume->error) &&
           vector_push(&resume->scratch, &resume->groups, halves[1], resume->error);
}

static bool sort_by_module(struct resume *resume, struct resume_group *group)
{
    const text_list *modules = &resume->model->trained->modules;
    struct map by_path = { 0 };
    vector_each (path, modules)
        if (!map_get(&by_path, *path) && !map_put(&by_path, &resume->scratch, *path, path, resume->error))
            return false;
    vector_each (parameter, &group->parameters) {
        const char *name = parameter->tensor->name, *dot = strrchr(name, '.');
        const char **path = map_get_prefix(&by_path, name, dot ? (size_t)(dot - name) : 0);
        if (!path) {
            error_set(
                resume->error, ERROR_UNSUPPORTED,
                "does not record the model's order of parameters, which is all that ties optimizer.pt to "
                "them");
            return error_hint(resume->error, "The other resume views go by name.");
        }
        parameter->module_index = (size_t)(path - modules->items);
    }
    sort_group(group);
    return true;
}

static bool has_saved_order(const struct resume *resume)
{
    vector_each (group, &resume->groups)
        vector_each (parameter, &group->parameters)
            if (parameter->tensor->position)
                return true;
    return false;
}

static bool has_trainers_groups(const struct resume *resume)
{
    vector_each (parameter, &resume->groups.items[0].parameters)
        if (is_exempt_from_decay(parameter->tensor))
            return false;
    return resume->groups.count == 2;
}

bool resume_settle_order(struct resume *resume)
{
    if (!has_one_group(resume))
        return has_saved_order(resume) || has_trainers_groups(resume) ||
               error_set(resume->error, ERROR_UNSUPPORTED,
                         "the optimizer's groups are not Trainer's, and the order inside them is not known");
    /* Without use_orig_params, FSDP1 has one group, which it lists unit by unit. An adapter's units are in
     * the model's order. */
    bool may_be_by_unit = has_saved_order(resume) && !resume->model->adapter;
    return (!may_be_by_unit || sort_by_module(resume, resume->groups.items)) && resume_split_group(resume);
}
