/* Goes through a family's files in order, and parses only those that do not fit the stencil of an earlier
 * one. */
#include "format/pytorch/rank_merger.h"

#include "base/parallel.h"
#include "format/pytorch/rank_stencil.h"

struct series {
    struct rank_merger *merger;
    struct arena arena; /* of the last file that was parsed */
    struct stencil stencil;
    size_t *members; /* of the stencil, for each of the merger's `latest` */
    size_t first;    /* the rank that the batch starts at */
    struct {
        struct arena arena;
        struct imprint imprint;
        bool fits;
    } batch[IO_THREADS];
    torch_file_visitor *visit;
    void *context;
};

static void series_destroy(struct series *series)
{
    arena_destroy(&series->arena);
    for (size_t i = 0; i < COUNT_OF(series->batch); i++)
        arena_destroy(&series->batch[i].arena);
}

static bool visit_from_first(void *context, size_t index, const struct torch_file *file, struct error *error)
{
    struct series *series = context;
    series->merger->latest.count = 0;
    return series->visit(series->context, series->first + index, file, error);
}

static bool parse_files(struct series *series, size_t count)
{
    struct loader *loader = series->merger->state.loader;
    text_list paths = { .items = series->merger->family.paths.items + series->first, .count = count };
    bool is_parsed = torch_files_visit(loader->files, &paths, visit_from_first, series, loader->error);
    series->first += count;
    return is_parsed;
}

static bool cut_stencil(struct series *series)
{
    struct rank_merger *merger = series->merger;
    struct error ignored;
    const struct file *file =
        file_open(merger->state.loader->files, merger->family.paths.items[series->first - 1], &ignored);
    arena_destroy(&series->arena);
    if (merger->needs_every_pickle || !merger->latest.count || !file ||
        !stencil_cut(&series->stencil, file, &series->arena, &ignored) ||
        !(series->members =
              arena_array(&series->arena, merger->latest.count, sizeof *series->members, &ignored)))
        return false;
    for (size_t i = 0; i < merger->latest.count; i++) {
        const struct latest_part *part = &merger->latest.items[i];
        series->members[i] =
            part->local.shards.count ? stencil_find_member(&series->stencil, &part->stored.blob) : 0;
        if (series->members[i] == series->stencil.members.count ||
            !shape_equals(&part->local.cut.coordinates, &series->stencil.coordinates))
            return false;
    }
    return true;
}

/* Where the rank's piece lies, provided that it has the size that the pickle states. */
static bool find_corner(const struct latest_part *part, const struct imprint *imprint, struct shape *corner)
{
    struct error ignored;
    struct shape sizes = part->local.shape;
    return mesh_cut_apply(&part->local.cut, &imprint->coordinates, corner, &sizes, &ignored) &&
           (part->local.shards.count ? shape_equals(&sizes, &part->stored.shape) : !shape_count(&sizes));
}

static bool match_file(void *context, size_t index, struct error *error)
{
    struct series *series = context;
    const struct rank_merger *merger = series->merger;
    struct imprint *imprint = &series->batch[index].imprint;
    struct shape corner;
    size_t rank = series->first + index;
    const struct file *file = file_open(merger->state.loader->files, merger->family.paths.items[rank], error);
    arena_destroy(&series->batch[index].arena);
    bool fits = file && stencil_match(&series->stencil, file, imprint, &series->batch[index].arena, error) &&
                (imprint->rank < 0 || (size_t)imprint->rank == rank);
    for (size_t i = 0; fits && i < merger->latest.count; i++)
        fits = find_corner(&merger->latest.items[i], imprint, &corner);
    series->batch[index].fits = fits;
    return true;
}

static bool add_imprint(struct series *series, const struct imprint *imprint)
{
    struct rank_merger *merger = series->merger;
    for (size_t i = 0; i < merger->latest.count; i++) {
        const struct latest_part *part = &merger->latest.items[i];
        struct local_shard shard = { .stored = part->stored };
        if (!part->local.shards.count)
            continue;
        shard.stored.blob.file = imprint->file;
        shard.stored.blob.offset = imprint->members.items[series->members[i]].header_offset;
        shard.stored.blob.header_size = 0;
        if (!find_corner(part, imprint, &shard.corner) ||
            !rank_merger_add_shard(merger, part->pieces, &shard, part->local.group_size))
            return error_prefix(merger->state.loader->error, "%s: %s", imprint->file->path,
                                part->pieces->tensor->name);
    }
    return true;
}

/* Stops at the first file that does not fit. */
static bool add_fitting_files(struct series *series)
{
    size_t ranks = series->merger->family.paths.count;
    while (series->first < ranks) {
        size_t count = min_u64(IO_THREADS, ranks - series->first);
        parallel_run(count, IO_THREADS, match_file, series, series->merger->state.loader->error);
        for (size_t i = 0; i < count; i++, series->first++)
            if (!series->batch[i].fits || !add_imprint(series, &series->batch[i].imprint))
                return !series->batch[i].fits;
    }
    return true;
}

bool rank_series_visit(struct rank_merger *merger, torch_file_visitor *visit, void *context)
{
    enum { FREE_STENCILS = 2, FILES_PER_STENCIL = 8 };
    CLEANUP(series_destroy) struct series series = { .merger = merger, .visit = visit, .context = context };
    size_t ranks = merger->family.paths.count;
    merger->keeps_latest = true;
    /* Where few files fit, parsing them all side by side is faster. */
    for (size_t stencils = 0;
         series.first + 1 < ranks && stencils < FREE_STENCILS + series.first / FILES_PER_STENCIL; stencils++)
        if (!parse_files(&series, 1) || (cut_stencil(&series) && !add_fitting_files(&series)))
            return false;
    return parse_files(&series, ranks - series.first);
}
