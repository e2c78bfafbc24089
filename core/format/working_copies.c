#include "format/working_copies.h"

#include "base/parallel.h"
#include "catalog/origin.h"
#include "catalog/prefetch.h"

#include <math.h>

/* With many ranks a share lies within one large tensor, and a few probes say as much as many. */
enum { MOST_PROBES_PER_RANK = 8, LEAST_PROBES_PER_RANK = 2, USUAL_PROBES = 1024, PROBE_ELEMENTS = 64 };

struct tally {
    uint64_t probes, disagreeing;
};

struct probe {
    const struct tensor *tensor;
    uint64_t first, count;
    const struct file *masters, *working_copies;
    bool disagrees;
};

struct comparer {
    struct loader *loader;
    struct arena scratch;
    VECTOR(struct probe) probes;
    struct map tallies; /* by a file's path */
};

static void comparer_destroy(struct comparer *comparer)
{
    arena_destroy(&comparer->scratch);
}

static bool is_saved_twice(const struct tensor *tensor)
{
    return tensor->working_copy && !tensor->tied_to && tensor->values->count == tensor->working_copy->count &&
           dtype_is_castable(tensor->values->dtype) && dtype_is_castable(tensor->working_copy->dtype);
}

static struct tally *tally_of(const struct comparer *comparer, const struct file *file)
{
    return map_get(&comparer->tallies, file->path);
}

static bool count_probe(struct comparer *comparer, const struct file *file)
{
    struct tally *tally = map_ensure(&comparer->tallies, &comparer->scratch, file->path, sizeof *tally,
                                     comparer->loader->error);
    return tally && ++tally->probes;
}

static bool add_probe(struct comparer *comparer, const struct tensor *tensor, uint64_t first, uint64_t most)
{
    struct probe probe = { tensor,
                           first,
                           min_u64(min_u64(most, PROBE_ELEMENTS), tensor->values->count - first),
                           array_origin_file(tensor->values, first),
                           array_origin_file(tensor->working_copy, first),
                           false };
    return !probe.masters || !probe.working_copies ||
           (count_probe(comparer, probe.masters) && count_probe(comparer, probe.working_copies) &&
            vector_push(&comparer->scratch, &comparer->probes, probe, comparer->loader->error));
}

static bool probe_missed_files(struct comparer *comparer, const struct tensor *tensor)
{
    uint64_t count = tensor->values->count;
    const uint64_t places[] = { count / 2, 0, count - min_u64(count, PROBE_ELEMENTS) };
    for (size_t i = 0; count && i < COUNT_OF(places); i++) {
        const struct file *masters = array_origin_file(tensor->values, places[i]),
                          *working_copies = array_origin_file(tensor->working_copy, places[i]);
        if (masters && working_copies &&
            !(tally_of(comparer, masters) && tally_of(comparer, working_copies)) &&
            !add_probe(comparer, tensor, places[i], PROBE_ELEMENTS))
            return false;
    }
    return true;
}

static bool plan_probes(struct comparer *comparer, bool probes_every_file)
{
    const struct catalog *catalog = comparer->loader->catalog;
    uint64_t total = 0;
    vector_each (tensor, &catalog->tensors)
        total += is_saved_twice(*tensor) ? (*tensor)->values->count : 0;
    uint64_t ranks = min_u64(catalog->ranks, MAX_RANKS);
    uint64_t probes =
        max_u64(LEAST_PROBES_PER_RANK * ranks, min_u64(MOST_PROBES_PER_RANK * ranks, USUAL_PROBES));
    uint64_t spacing = max_u64(1, total / probes), next = spacing / 2;
    vector_each (tensor, &catalog->tensors) {
        uint64_t count = is_saved_twice(*tensor) ? (*tensor)->values->count : 0;
        for (; next < count; next += spacing)
            if (!add_probe(comparer, *tensor, next, spacing))
                return false;
        next -= count;
    }
    vector_each (tensor, &catalog->tensors)
        if (probes_every_file && is_saved_twice(*tensor) && !probe_missed_files(comparer, *tensor))
            return false;
    return true;
}

static void prefetch_probes(const struct comparer *comparer)
{
    CLEANUP(prefetch_send) struct prefetch prefetch = { 0 };
    vector_each (probe, &comparer->probes) {
        prefetch_add(&prefetch, probe->tensor->values, probe->first, probe->count);
        prefetch_add(&prefetch, probe->tensor->working_copy, probe->first, probe->count);
    }
}

static bool run_probe(void *context, size_t index, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct comparer *comparer = context;
    struct probe *probe = &comparer->probes.items[index];
    const struct array *working = probe->tensor->working_copy;
    const struct array *arrays[] = { array_cast(probe->tensor->values, working->dtype, &scratch, error),
                                     working };
    float values[2][PROBE_ELEMENTS];
    for (size_t i = 0; i < 2; i++) {
        const struct array *wide = array_cast(arrays[i], DTYPE_F32, &scratch, error);
        if (!wide || !comparer->loader->read(wide, probe->first, probe->count, values[i], error))
            return false;
    }
    for (size_t i = 0; i < probe->count; i++)
        probe->disagrees |= islessgreater(values[0][i], values[1][i]);
    return true;
}

static double share(const struct comparer *comparer, const struct file *file)
{
    const struct tally *tally = tally_of(comparer, file);
    return (double)tally->disagreeing / (double)tally->probes;
}

bool working_copies_check(struct loader *loader, bool probes_every_file)
{
    CLEANUP(comparer_destroy) struct comparer comparer = { .loader = loader };
    if (loader->catalog->evidence.has_quantized_copies)
        return true;
    if (!plan_probes(&comparer, probes_every_file))
        return false;
    prefetch_probes(&comparer);
    if (!parallel_run(comparer.probes.count, IO_THREADS, run_probe, &comparer, loader->error))
        return false;
    vector_each (probe, &comparer.probes) {
        tally_of(&comparer, probe->masters)->disagreeing += probe->disagrees;
        tally_of(&comparer, probe->working_copies)->disagreeing += probe->disagrees;
    }
    const struct probe *worst = NULL;
    double worst_shares = 0;
    vector_each (probe, &comparer.probes) {
        double of_masters = share(&comparer, probe->masters),
               of_copies = share(&comparer, probe->working_copies);
        if (probe->disagrees && (of_masters >= 0.5 || of_copies >= 0.5) &&
            of_masters + of_copies > worst_shares) {
            worst = probe;
            worst_shares = of_masters + of_copies;
        }
    }
    return !worst || working_copies_disagree(worst->tensor->name, worst->tensor->values,
                                             worst->tensor->working_copy, worst->first, loader->error);
}

bool working_copies_disagree(const char *name, const struct array *master, const struct array *working_copy,
                             uint64_t index, struct error *error)
{
    const char *masters = array_origin_path(master, index), *copies = array_origin_path(working_copy, index);
    error_set(error, ERROR_CORRUPT, "%s: its master of %s does not round to the weight in %s",
              masters ? masters : "the optimizer", name, copies ? copies : "the model");
    return format_hint_one_save(error);
}
