/* The few traces that a foreign data file leaves: DCP records neither a step nor a checksum for one. */
#include "format/pytorch/dcp.h"

#include "base/parallel.h"
#include "base/text.h"
#include "catalog/sample.h"
#include "format/rank_traces.h"

#include <string.h>

/* Parameters that got no gradient fall behind, and a few of them could have a file to themselves by chance.
 */
enum { LEAST_STEP_COUNTS = 4 };

struct witnesses {
    struct dcp *dcp;
    VECTOR(const struct dcp_file *) files;
    rank_trace_list traces; /* of those */
};

static bool open_item(void *context, size_t index, struct error *error)
{
    const struct array *item = ((struct dcp *)context)->to_check.items[index];
    return item->deferred.resolve(item, error) != NULL;
}

/* Copies are healthy where each rank keeps its own replicas, or where experts start from one dense layer. */
static bool open_witness(void *context, size_t index, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    const struct witnesses *witnesses = context;
    const struct dcp *dcp = witnesses->dcp;
    const struct dcp_file *file = witnesses->files.items[index];
    enum dtype dtype = dtype_parse(file->witness_entry->dtype_name, SPELLING_TORCH);
    const struct array *item = dcp_chunk_array(file->witness, dtype, &scratch, error);
    if (!item || !(item = item->deferred.resolve(item, error)))
        return false;
    const struct dcp_entry *entry = file->witness_entry;
    bool may_be_replica =
        dcp->is_per_rank && entry->chunks.count * item->count >= 2 * shape_count(&entry->shape);
    return may_be_replica || strstr(entry->key, "expert") ||
           array_fingerprint(item, dcp->loader->read, &witnesses->traces.items[index].fingerprint, error);
}

bool dcp_check_items(struct dcp *dcp, bool are_weights)
{
    struct error *error = dcp->loader->error;
    struct witnesses witnesses = { .dcp = dcp };
    vector_each (file, &dcp->files)
        if ((*file)->witness && !(vector_push(&dcp->scratch, &witnesses.files, *file, error) &&
                                  vector_push(&dcp->scratch, &witnesses.traces,
                                              ((struct rank_trace){ (*file)->file, 0 }), error)))
            return false;
    if (!parallel_run(dcp->to_check.count, IO_THREADS, open_item, dcp, error) ||
        !parallel_run(witnesses.files.count, IO_THREADS, open_witness, &witnesses, error))
        return false;
    dcp->to_check.count = 0;
    vector_each (file, &dcp->files)
        (*file)->witness = NULL;
    return rank_traces_check_copies(&witnesses.traces, error) &&
           (!are_weights || rank_traces_note_times(&witnesses.traces, dcp->loader->catalog, error));
}

struct step_count {
    const struct dcp_entry *entry;
    const struct dcp_chunk *chunk;
};

/* The counts that an optimizer keeps, one for each parameter, and that lie in one file. */
struct file_steps {
    const struct dcp_file *file;
    VECTOR(struct step_count) counts;
    size_t read;
    int64_t step; /* NO_STEP unless those that were read agree */
};

struct step_search {
    struct dcp *dcp;
    VECTOR(struct file_steps *) files;
    size_t most_read;
};

static bool list_counts(struct step_search *search)
{
    struct dcp *dcp = search->dcp;
    struct error *error = dcp->loader->error;
    struct map by_name = { 0 };
    vector_each (each, &dcp->entries) {
        const struct dcp_entry *entry = *each;
        if (!text_match(entry->key, "*state.*.step", NULL) || !text_equals(entry->dtype_name, "float32"))
            continue;
        vector_each (chunk, &entry->chunks) {
            const struct dcp_file *file = chunk->place.file;
            if (!file || shape_count(chunk->sizes) != 1)
                continue;
            struct file_steps *steps = map_ensure(&by_name, &dcp->scratch, file->name, sizeof *steps, error);
            if (!steps || (!steps->file && !vector_push(&dcp->scratch, &search->files, steps, error)))
                return false;
            steps->file = file;
            if (!vector_push(&dcp->scratch, &steps->counts, ((struct step_count){ entry, chunk }), error))
                return false;
        }
    }
    size_t kept = 0;
    vector_each (steps, &search->files)
        if ((*steps)->counts.count >= LEAST_STEP_COUNTS)
            search->files.items[kept++] = *steps;
    search->files.count = kept;
    return true;
}

/* A count that cannot be read is the optimizer's loss, and no evidence. */
static bool read_counts(void *context, size_t index, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    const struct step_search *search = context;
    struct file_steps *steps = search->files.items[index];
    for (; steps->read < min_u64(steps->counts.count, search->most_read) && steps->step != NO_STEP;
         steps->read++) {
        const struct array *count =
            dcp_chunk_array(steps->counts.items[steps->read].chunk, DTYPE_F32, &scratch, error);
        float number;
        int64_t step = count && search->dcp->loader->read(count, 0, 1, &number, error)
                           ? step_from_number(number)
                           : NO_STEP;
        steps->step = !steps->read || step == steps->step ? step : NO_STEP;
    }
    return true;
}

/* The first file of another step than the first, provided that each file has one step. */
static const struct file_steps *find_other_step(struct step_search *search, size_t most_read)
{
    const struct file_steps *other = NULL;
    search->most_read = most_read;
    parallel_run(search->files.count, IO_THREADS, read_counts, search, search->dcp->loader->error);
    vector_each (steps, &search->files) {
        if ((*steps)->step == NO_STEP)
            return NULL;
        other = other || (*steps)->step == search->files.items[0]->step ? other : *steps;
    }
    return other;
}

/* The stages of a pipeline may have trained for different times, but not the shards of one parameter. */
static bool shares_parameter(struct dcp *dcp, const struct file_steps *steps, const struct dcp_file *other)
{
    vector_each (count, &steps->counts) {
        const char *key = count->entry->key;
        key = arena_format(&dcp->scratch, dcp->loader->error, "%.*sexp_avg",
                           (int)(strlen(key) - strlen("step")), key);
        const struct dcp_entry *moment = key ? map_get(&dcp->by_key, key) : NULL;
        for (size_t i = 0; moment && i < moment->chunks.count; i++)
            if (moment->chunks.items[i].place.file == other)
                return true;
    }
    return false;
}

bool dcp_check_steps(struct dcp *dcp)
{
    struct step_search search = { .dcp = dcp };
    if (dcp->loader->keeps_evidence)
        return true; /* verify reports every count that lags */
    if (!list_counts(&search))
        return false;
    const struct file_steps *other = find_other_step(&search, 1) ? find_other_step(&search, SIZE_MAX) : NULL;
    const struct file_steps *first = other ? search.files.items[0] : NULL;
    if (!other || !shares_parameter(dcp, other, first->file))
        return true;
    error_set(dcp->loader->error, ERROR_CORRUPT,
              "%s: is from the optimizer's step %" PRId64 ", but %s is from step %" PRId64,
              other->file->file->path, other->step, first->file->name, first->step);
    return format_hint_one_save(dcp->loader->error);
}
