#include "model/average.h"

#include "base/text.h"
#include "format/run.h"
#include "transform/transform.h"

#include <string.h>

enum { MAX_AVERAGED = 1000 };

static bool list_last(const char *source, uint64_t wanted, text_list *tags, struct arena *arena,
                      struct error *error)
{
    const struct folder *run = folder_open(source, arena, error);
    struct run_survey survey;
    text_list finished = { 0 };
    if (!run || !run_survey(run, &survey, arena, error))
        return false;
    /* One without a step, such as last.ckpt, repeats another. */
    vector_each (checkpoint, &survey.checkpoints)
        if (checkpoint->state != RUN_UNFINISHED && checkpoint->step != NO_STEP &&
            !vector_push(arena, &finished, checkpoint->entry->name, error))
            return false;
    if (wanted > finished.count) {
        error_set(error, ERROR_INCOMPLETE,
                  "%s: has %zu finished checkpoints, and --average asks for %" PRIu64, source, finished.count,
                  wanted);
        return error_hint(error, "Name the run's folder, and ask for no more checkpoints than it has.");
    }
    *tags = (text_list){ finished.items + finished.count - wanted, wanted, wanted };
    return true;
}

/* `spec` is `last:N`, or names and steps between commas. */
static bool list_tags(const char *source, const char *spec, text_list *tags, struct arena *arena,
                      struct error *error)
{
    uint64_t wanted;
    if (text_after(spec, "last:")) {
        if (!text_match(spec, "last:#", &wanted) || !wanted || wanted > MAX_AVERAGED)
            return error_set(error, ERROR_USAGE, "--average %s: give a number from 1 to %d, as in last:3",
                             spec, MAX_AVERAGED);
        return list_last(source, wanted, tags, arena, error);
    }
    for (const char *item = spec;; item += strcspn(item, ",") + 1) {
        item += strspn(item, " ");
        size_t size = strcspn(item, ",");
        if (!size || tags->count == MAX_AVERAGED)
            return error_set(error, ERROR_USAGE,
                             "--average %s: give last:N, or up to %d checkpoints between commas", spec,
                             MAX_AVERAGED);
        const char *tag = arena_string(arena, item, size, error);
        if (!tag || !vector_push(arena, tags, tag, error))
            return false;
        if (!item[size])
            return true;
    }
}

static struct catalog *weights_of(const struct model *model)
{
    return model->merged ? model->merged : model->trained;
}

bool average_read(struct model *model, const char *source, struct error *error)
{
    const struct ckptfs_options *options = model->options;
    text_list tags = { 0 };
    if (options->tag || options->view > CKPTFS_VIEW_MASTER)
        return error_set(error, ERROR_USAGE,
                         "--average goes with neither --tag nor a view other than master");
    if (!list_tags(source, options->average, &tags, &model->arena, error) ||
        !(model->earlier = arena_array(&model->arena, tags.count, sizeof *model->earlier, error)))
        return false;
    for (size_t i = 0; i < tags.count; i++) {
        struct model *each = i + 1 < tags.count ? &model->earlier[model->earlier_count++] : model;
        if ((each != model && !model_start(each, options, error)) ||
            !model_read(each, source, tags.items[i], error))
            return false;
        text_append_item(model->averaged_tags, sizeof model->averaged_tags, tags.items[i]);
        if (!each->trained)
            return error_set(error, ERROR_UNSUPPORTED, "%s: %s is itself a run", source, tags.items[i]);
        if (each != model && !model_complete(each, error))
            return model_explain_base(each, error);
    }
    return true;
}

bool average_apply(struct model *model, struct error *error)
{
    struct catalog *mean = weights_of(model),
                   **earlier = arena_array(&model->arena, model->earlier_count, sizeof *earlier, error);
    if (!earlier)
        return false;
    if (model->adapter && !model->merged)
        return error_set(
            error, ERROR_USAGE,
            "the mean of LoRA's factors is not that of the models, so --average needs --names hub");
    for (size_t i = 0; i < model->earlier_count; i++)
        earlier[i] = weights_of(&model->earlier[i]);
    model->trained->state_lost = "an average has no optimizer state";
    model->trained->groups.count = model->merged ? 0 : model->trained->groups.count;
    return (transform_average(mean, earlier, model->earlier_count, cpu_read, error) ||
            error_prefix(error, "%s", model->location.shards->path)) &&
           catalog_note(
               mean,
               arena_format(&model->arena, error, "The weights are the mean of %s.", model->averaged_tags),
               error);
}
