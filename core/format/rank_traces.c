#include "format/rank_traces.h"

#include <stdlib.h>
#include <string.h>

static struct rank_trace *sorted(const rank_trace_list *traces, int (*compare)(const void *, const void *),
                                 struct arena *arena, struct error *error)
{
    struct rank_trace *copy = arena_copy(arena, traces->items, traces->count * sizeof *copy, error);
    if (copy)
        qsort(copy, traces->count, sizeof *copy, compare);
    return copy;
}

static int compare_contents(const void *a, const void *b)
{
    const struct rank_trace *x = a, *y = b;
    if (x->fingerprint != y->fingerprint)
        return x->fingerprint < y->fingerprint ? -1 : 1;
    return (x->file->size > y->file->size) - (x->file->size < y->file->size);
}

static bool check_not_copy(const struct file *file, const struct file *other, struct error *error)
{
    enum { WINDOWS = 64, WINDOW_BYTES = 4096 };
    uint8_t bytes[2][WINDOW_BYTES];
    size_t size = min_u64(WINDOW_BYTES, file->size);
    for (uint64_t i = 0; i < WINDOWS; i++) {
        uint64_t offset = (file->size - size) / (WINDOWS - 1) * i;
        if (!file_read(file, offset, size, bytes[0], error) ||
            !file_read(other, offset, size, bytes[1], error))
            return false;
        if (memcmp(bytes[0], bytes[1], size) != 0)
            return true;
    }
    error_set(error, ERROR_CORRUPT, "%s: is a copy of %s, so one rank's weights are lost", file->path,
              other->path);
    return format_hint_one_save(error);
}

/* A slip makes a pair. Where more files are alike, the ranks were filled alike. */
bool rank_traces_check_copies(const rank_trace_list *traces, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    const struct rank_trace *by_content = sorted(traces, compare_contents, &scratch, error);
    for (size_t first = 0, end = 0; by_content && first < traces->count; first = end) {
        while (end < traces->count && compare_contents(&by_content[first], &by_content[end]) == 0)
            end++;
        if (end - first == 2 && by_content[first].fingerprint &&
            !check_not_copy(by_content[first + 1].file, by_content[first].file, error))
            return false;
    }
    return by_content != NULL;
}

static double time_of(const struct rank_trace *trace)
{
    return (double)trace->file->identity.st_mtim.tv_sec;
}

static int compare_times(const void *a, const void *b)
{
    return (time_of(a) > time_of(b)) - (time_of(a) < time_of(b));
}

bool rank_traces_note_times(const rank_trace_list *traces, struct catalog *catalog, struct error *error)
{
    enum {
        LEAST_GAP_SECONDS = 600,
        LEAST_FILES = 3
    }; /* two large files that are copied in turn leave a gap too */
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    const struct rank_trace *by_time = sorted(traces, compare_times, &scratch, error);
    for (size_t i = 1; by_time && traces->count >= LEAST_FILES && i < traces->count; i++) {
        double gap = time_of(&by_time[i]) - time_of(&by_time[i - 1]);
        if (gap >= LEAST_GAP_SECONDS &&
            gap >= 0.8 * (time_of(&by_time[traces->count - 1]) - time_of(by_time)))
            return catalog_note(
                catalog,
                arena_format(catalog->arena, error,
                             "%zu of the %zu files of weights, such as %s, are %.0f minutes older than the "
                             "others. Make sure that they are from the same step: nothing in them says.",
                             i, traces->count, by_time[i - 1].file->path, gap / 60),
                error);
    }
    return by_time != NULL;
}
