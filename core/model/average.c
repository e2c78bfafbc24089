#include "model/average.h"

#include "base/text.h"
#include "format/run.h"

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

bool average_list_tags(const char *source, const char *spec, text_list *tags, struct arena *arena,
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
