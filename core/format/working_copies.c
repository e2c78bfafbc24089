#include "format/working_copies.h"

#include "base/parallel.h"
#include "catalog/origin.h"

#include <math.h>

enum { PROBES_PER_RANK = 8, PROBE_ELEMENTS = 64 };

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
    struct error *error = comparer->loader->error;
    struct tally *tally = tally_of(comparer, file);
    return (tally || ((tally = arena_new(&comparer->scratch, struct tally, error)) &&
                      map_put(&comparer->tallies, &comparer->scratch, file->path, tally, error))) &&
           ++tally->probes;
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

static bool plan_probes(struct comparer *comparer, bool probes_every_file)
{
    const struct catalog *catalog = comparer->loader->catalog;
    uint64_t total = 0;
    vector_each (tensor, &catalog->tensors)
        total += is_saved_twice(*tensor) ? (*tensor)->values->count : 0;
    uint64_t spacing = max_u64(1, total / (PROBES_PER_RANK * min_u64(catalog->ranks, MAX_RANKS))),
             next = spacing / 2;
    vector_each (tensor, &catalog->tensors) {
        uint64_t count = is_saved_twice(*tensor) ? (*tensor)->values->count : 0;
        for (; next < count; next += spacing)
            if (!add_probe(comparer, *tensor, next, spacing))
                return false;
        next -= count;
    }
    vector_each (tensor, &catalog->tensors) {
        const struct file *file = probes_every_file && is_saved_twice(*tensor)
                                      ? array_origin_file((*tensor)->working_copy, 0)
                                      : NULL;
        if (file && !tally_of(comparer, file) &&
            !add_probe(comparer, *tensor, (*tensor)->values->count / 2, PROBE_ELEMENTS))
            return false;
    }
    return true;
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

bool working_copies_compare(struct loader *loader, bool probes_every_file, struct disagreement *found)
{
    CLEANUP(comparer_destroy) struct comparer comparer = { .loader = loader };
    *found = (struct disagreement){ .is_total = true };
    if (loader->catalog->evidence.has_quantized_copies)
        return true;
    if (!plan_probes(&comparer, probes_every_file) ||
        !parallel_run(comparer.probes.count, IO_THREADS, run_probe, &comparer, loader->error))
        return false;
    vector_each (probe, &comparer.probes) {
        tally_of(&comparer, probe->masters)->disagreeing += probe->disagrees;
        tally_of(&comparer, probe->working_copies)->disagreeing += probe->disagrees;
    }
    double worst = 0;
    vector_each (probe, &comparer.probes) {
        double of_masters = share(&comparer, probe->masters),
               of_copies = share(&comparer, probe->working_copies);
        found->is_total &=
            of_masters >= 0.5 && probe->working_copies == comparer.probes.items[0].working_copies;
        if (probe->disagrees && (of_masters >= 0.5 || of_copies >= 0.5) && of_masters + of_copies > worst) {
            *found = (struct disagreement){ probe->tensor->name, probe->masters, probe->working_copies,
                                            found->is_total };
            worst = of_masters + of_copies;
        }
    }
    return true;
}

bool working_copies_refuse(const struct disagreement *found, struct error *error)
{
    if (!found->name)
        return true;
    error_set(error, ERROR_CORRUPT,
              "%s: is from another step or run than %s: its masters of %s do not round to the weights there",
              found->masters->path, found->working_copies->path, found->name);
    return format_hint_one_save(error);
}
