/* A rank's file of weights states no step. One from another save shows only in its replicas or its
 * neighbours. */
#include "format/pytorch/rank_merger.h"

#include "base/parallel.h"
#include "base/text.h"
#include "catalog/origin.h"
#include "catalog/sample.h"
#include "format/rank_traces.h"

enum { SAMPLED_MATRICES = 12 };

struct tally {
    unsigned sampled, differing;
};

struct comparison {
    const char *name;
    const struct array *original, *copy;
    struct tally *tally; /* of the copy's file */
    bool match;
};

struct replica_check {
    struct loader *loader;
    struct arena *scratch;
    struct map tallies; /* by a file's path */
    VECTOR(struct comparison) comparisons;
};

static bool sample_matrix(struct replica_check *check, const struct pieces *pieces)
{
    struct error *error = check->loader->error;
    struct map by_corner = { 0 };
    vector_each (box, &pieces->boxes) {
        const struct file *file = array_origin_file(box->values, 0);
        if (!file)
            continue;
        const char *corner = arena_format(check->scratch, error, "%s", shape_text(&box->corner).text);
        struct comparison comparison = {
            pieces->tensor->name, corner ? map_get(&by_corner, corner) : NULL, box->values,
            map_ensure(&check->tallies, check->scratch, file->path, sizeof(struct tally), error), false
        };
        if (!corner || !comparison.tally)
            return false;
        comparison.tally->sampled++;
        if (!(comparison.original ? vector_push(check->scratch, &check->comparisons, comparison, error)
                                  : map_put(&by_corner, check->scratch, corner, box->values, error)))
            return false;
    }
    return true;
}

static bool compare(void *context, size_t index, struct error *error)
{
    struct replica_check *check = context;
    struct comparison *comparison = &check->comparisons.items[index];
    return array_starts_match(comparison->original, comparison->copy, check->loader->read, &comparison->match,
                              error);
}

/* What tensor parallelism repeats may drift apart in a healthy run, but that is never most of a file. */
static bool check_replicas(const struct rank_merger *merger, struct arena *scratch)
{
    struct replica_check check = { .loader = merger->state.loader, .scratch = scratch };
    struct error *error = check.loader->error;
    VECTOR(const struct pieces *) matrices = { 0 };
    vector_each (pieces, &merger->sharded)
        if ((*pieces)->shape.rank > 1 && !vector_push(scratch, &matrices, *pieces, error))
            return false;
    /* One from each share of the list, at a varying place, so as not to fall in step with the layers. */
    size_t count = min_u64(SAMPLED_MATRICES, matrices.count);
    for (size_t i = 0; i < count; i++)
        if (!sample_matrix(&check, matrices.items[matrices.count * i / count + i % (matrices.count / count)]))
            return false;
    if (!parallel_run(check.comparisons.count, IO_THREADS, compare, &check, error))
        return false;
    vector_each (each, &check.comparisons)
        if (!each->match && 2 * ++each->tally->differing > each->tally->sampled) {
            error_set(
                error, ERROR_CORRUPT,
                "%s: is from another step or run than %s: its copies of %s and most other weights differ",
                array_origin_file(each->copy, 0)->path, array_origin_file(each->original, 0)->path,
                each->name);
            return format_hint_one_save(error);
        }
    return true;
}

struct schedules {
    struct file_set *files;
    text_list paths;
    int64_t *steps;
};

/* The weights do not depend on the file, so a damaged one is passed over. */
static bool read_schedule(void *context, size_t index, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct schedules *schedules = context;
    struct torch_file file;
    schedules->steps[index] =
        torch_file_open(&file, schedules->files, schedules->paths.items[index], &scratch, error)
            ? value_integer(value_get(value_get(file.root, "lr_scheduler"), "last_epoch"), NO_STEP)
            : NO_STEP;
    return true;
}

/* verl saves each rank's scheduler beside its weights, and a rank's files are copied together. */
static bool check_schedules(const struct rank_merger *merger, struct arena *scratch)
{
    struct loader *loader = merger->state.loader;
    struct schedules schedules = { .files = loader->files };
    uint64_t numbers[2];
    vector_each (entry, &merger->family.folder->entries)
        if (text_match(entry->name, "extra_state_world_size_#_rank_#.pt", numbers) &&
            numbers[0] == merger->family.paths.count &&
            !vector_push(scratch, &schedules.paths, entry->path, loader->error))
            return false;
    if (!(schedules.steps =
              arena_array(scratch, schedules.paths.count, sizeof *schedules.steps, loader->error)))
        return false;
    parallel_run(schedules.paths.count, IO_THREADS, read_schedule, &schedules, loader->error);
    for (size_t i = 0, first = 0; i < schedules.paths.count; i++) {
        first = schedules.steps[first] == NO_STEP ? i : first;
        if (schedules.steps[i] != NO_STEP && schedules.steps[i] != schedules.steps[first]) {
            error_set(loader->error, ERROR_CORRUPT,
                      "%s: is from step %" PRId64 ", but %s is from step %" PRId64, schedules.paths.items[i],
                      schedules.steps[i], schedules.paths.items[first], schedules.steps[first]);
            return format_hint_one_save(loader->error);
        }
    }
    return true;
}

static bool note_times(const struct rank_merger *merger, struct arena *scratch)
{
    struct loader *loader = merger->state.loader;
    rank_trace_list traces = { 0 };
    vector_each (path, &merger->family.paths) {
        struct rank_trace trace = { .file = file_open(loader->files, *path, loader->error) };
        if (!trace.file || !vector_push(scratch, &traces, trace, loader->error))
            return false;
    }
    return rank_traces_note_times(&traces, loader->catalog, loader->error);
}

bool rank_evidence_check(const struct rank_merger *merger)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    return check_replicas(merger, &scratch) && check_schedules(merger, &scratch) &&
           note_times(merger, &scratch);
}
