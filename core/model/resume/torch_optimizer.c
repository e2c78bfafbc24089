/* The state_dict of torch's AdamW, which the plain and FSDP views share. */
#include "model/resume/resume.h"

#include "container/json.h"

#include <string.h>

/* DeepSpeed's own Adam has none of these, and a sharded load asks for each one. */
static const char defaults_text[] =
    "{\"amsgrad\": false, \"maximize\": false, \"foreach\": null, \"capturable\": false, "
    "\"differentiable\": false, \"fused\": null, \"decoupled_weight_decay\": true}";

static bool set_default(cJSON *settings, const char *key, const cJSON *value, struct error *error)
{
    return json_get(settings, key) || json_add(settings, key, cJSON_Duplicate(value, true), error);
}

static bool complete_settings(cJSON *settings, const cJSON *defaults, struct error *error)
{
    const cJSON *setting;
    if (cJSON_IsFalse(json_get(settings, "bias_correction")) ||
        cJSON_IsFalse(json_get(settings, "correct_bias")))
        return error_set(error, ERROR_UNSUPPORTED, "its Adam corrects no bias, which torch's always does");
    cJSON_ArrayForEach (setting, defaults)
        if (!set_default(settings, setting->string, setting, error))
            return false;
    return set_default(settings, "initial_lr", json_get(settings, "lr"), error);
}

bool resume_prepare_for_torch(struct resume *resume)
{
    if (resume_has_deepspeed_scheduler(resume)) {
        error_set(resume->error, ERROR_UNSUPPORTED,
                  "its scheduler is one of DeepSpeed's own, which no other trainer can continue");
        return error_hint(resume->error, "resume/deepspeed keeps it.");
    }
    CLEANUP(json_free) cJSON *defaults = json_parse(defaults_text, strlen(defaults_text), resume->error);
    if (!defaults)
        return false;
    vector_each (group, &resume->groups)
        if (!complete_settings(group->settings, defaults, resume->error))
            return false;
    return resume_add_scheduler(resume) && resume_pass_through(resume, TRAINER_SCALER);
}

void resume_write_names(const struct resume_group *group, struct pickle_writer *pickle)
{
    pickle_begin(pickle, PICKLE_LIST);
    vector_each (parameter, &group->parameters)
        pickle_text(pickle, parameter->tensor->name);
    pickle_end(pickle, PICKLE_LIST);
}

static void write_numbers(struct pickle_writer *pickle, size_t first, size_t count)
{
    pickle_begin(pickle, PICKLE_LIST);
    for (size_t number = first; number < first + count; number++)
        pickle_integer(pickle, (int64_t)number);
    pickle_end(pickle, PICKLE_LIST);
}

static void write_state(const struct resume_parameter *parameter, struct pickle_writer *pickle)
{
    pickle_begin(pickle, PICKLE_DICT);
    for (int kind = 0; kind < ADAM_STATE_COUNT; kind++) {
        pickle_text(pickle, adam_state_names[kind]);
        pickle_tensor(pickle, parameter->state[kind]);
    }
    pickle_end(pickle, PICKLE_DICT);
}

static void write_states(const struct resume *resume, struct pickle_writer *pickle, bool has_names)
{
    int64_t number = -1;
    pickle_begin(pickle, PICKLE_DICT);
    vector_each (group, &resume->groups)
        vector_each (parameter, &group->parameters) {
            number++;
            if (!parameter->state[ADAM_STEP])
                continue;
            if (has_names)
                pickle_text(pickle, parameter->tensor->name);
            else
                pickle_integer(pickle, number);
            write_state(parameter, pickle);
        }
    pickle_end(pickle, PICKLE_DICT);
}

static void write_groups(const struct resume *resume, struct pickle_writer *pickle, bool has_names)
{
    const cJSON *setting;
    size_t first = 0;
    pickle_begin(pickle, PICKLE_LIST);
    vector_each (group, &resume->groups) {
        pickle_begin(pickle, PICKLE_DICT);
        cJSON_ArrayForEach (setting, group->settings) {
            pickle_text(pickle, setting->string);
            pickle_json(pickle, setting);
        }
        pickle_text(pickle, "params");
        if (has_names)
            resume_write_names(group, pickle);
        else
            write_numbers(pickle, first, group->parameters.count);
        pickle_end(pickle, PICKLE_DICT);
        first += group->parameters.count;
    }
    pickle_end(pickle, PICKLE_LIST);
}

void resume_write_optimizer(const struct resume *resume, struct pickle_writer *pickle, bool has_names)
{
    pickle_begin(pickle, PICKLE_DICT);
    pickle_text(pickle, "state");
    write_states(resume, pickle, has_names);
    pickle_text(pickle, "param_groups");
    write_groups(resume, pickle, has_names);
    pickle_end(pickle, PICKLE_DICT);
}
