#include "model/average.h"

#include "base/text.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_AVERAGED = 1000 };

struct numbered {
    const char *name;
    uint64_t step;
};

static int compare_steps(const void *a, const void *b)
{
    uint64_t x = ((const struct numbered *)a)->step, y = ((const struct numbered *)b)->step;
    return (x > y) - (x < y);
}

static bool list_last(const char *source, uint64_t wanted, text_list *tags, struct file_set *files,
                      struct arena *arena, struct error *error)
{
    VECTOR(struct numbered) found = { 0 };
    const struct folder *run = folder_open(source, arena, error);
    if (!run)
        return false;
    vector_each (entry, &run->entries) {
        struct numbered checkpoint = { .name = entry->name };
        bool is_tag = entry->is_folder && text_match(entry->name, "global_step#", &checkpoint.step);
        if ((is_tag || run_checkpoint_step(entry, &checkpoint.step)) &&
            !vector_push(arena, &found, checkpoint, error))
            return false;
    }
    if (found.count)
        qsort(found.items, found.count, sizeof *found.items, compare_steps);

    /* One that comes after the latest is still being written. */
    struct error ignored;
    const char *latest = run_latest(run, files, arena, &ignored);
    size_t end = found.count;
    for (size_t i = 0; i < found.count; i++)
        end = text_equals(found.items[i].name, latest) ? i + 1 : end;
    if (wanted > end)
        return error_set(error, ERROR_INCOMPLETE,
                         "%s: has %zu numbered checkpoints, and --average asks for %" PRIu64, source, end,
                         wanted) ||
               error_hint(error, "Name the run's folder, and ask for no more checkpoints than it has.");
    for (size_t i = end - wanted; i < end; i++)
        if (!vector_push(arena, tags, found.items[i].name, error))
            return false;
    return true;
}

bool average_list_tags(const char *source, const char *spec, text_list *tags, struct file_set *files,
                       struct arena *arena, struct error *error)
{
    uint64_t wanted;
    if (text_after(spec, "last:")) {
        if (!text_match(spec, "last:#", &wanted) || !wanted || wanted > MAX_AVERAGED)
            return error_set(error, ERROR_USAGE, "--average %s: give a number from 1 to %d, as in last:3",
                             spec, MAX_AVERAGED);
        return list_last(source, wanted, tags, files, arena, error);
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
