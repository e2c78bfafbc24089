#include "format/megatron/rank_grid.h"

#include "base/text.h"
#include "catalog/sample.h"

#include <stdio.h>

static const char file_name[] = "model_optim_rng.pt";

static bool parse_folder_name(const struct folder_entry *entry, struct rank_file *file)
{
    static const char *const patterns[] = { "mp_rank_#", "mp_rank_#_#", "mp_rank_#_#_#" };
    for (unsigned i = 0; entry->is_folder && i < COUNT_OF(patterns); i++) {
        uint64_t numbers[3] = { 0 };
        if (text_match(entry->name, patterns[i], numbers)) {
            *file = (struct rank_file){ .tensor_rank = numbers[0],
                                        .suffixes = { numbers[1], numbers[2] },
                                        .suffix_count = i };
            return true;
        }
    }
    return false;
}

bool rank_grid_probe(const struct folder *folder)
{
    struct rank_file file;
    vector_each (entry, &folder->entries)
        if (parse_folder_name(entry, &file))
            return true;
    return false;
}

bool rank_grid_list(struct rank_grid *grid, struct loader *loader, const struct folder *folder)
{
    *grid = (struct rank_grid){ .loader = loader, .folder = folder };
    vector_each (entry, &folder->entries) {
        struct rank_file file;
        if (!parse_folder_name(entry, &file))
            continue;
        const struct folder *own = folder_open_relative(folder, entry->name, loader->arena, loader->error);
        if (!own)
            return false;
        /* A rank that has no weights to write may still make its folder. */
        if ((file.path = folder_file(own, file_name)) &&
            (!vector_push(loader->arena, &grid->files, file, loader->error) ||
             !vector_push(loader->arena, &grid->paths, file.path, loader->error)))
            return false;
    }
    if (!grid->files.count)
        return format_missing_file(folder, "mp_rank_*/model_optim_rng.pt", loader->error);
    return format_check_ranks(loader, folder, (int64_t)grid->files.count);
}

static uint64_t cell_count(const struct rank_grid *grid)
{
    return grid->pipeline_ranks * grid->expert_ranks * grid->tensor_ranks;
}

static uint64_t cell_of(const struct rank_grid *grid, uint64_t pipeline, uint64_t expert, uint64_t tensor)
{
    return (pipeline * grid->expert_ranks + expert) * grid->tensor_ranks + tensor;
}

static bool place_file(const struct rank_grid *grid, struct rank_file *file, bool *is_present)
{
    unsigned used = 0;
    file->pipeline_rank = grid->pipeline_ranks > 1 ? file->suffixes[used++] : 0;
    file->expert_rank = grid->expert_ranks > 1 ? file->suffixes[used++] : 0;
    if (used != file->suffix_count || file->tensor_rank >= grid->tensor_ranks ||
        file->pipeline_rank >= grid->pipeline_ranks || file->expert_rank >= grid->expert_ranks)
        return error_set(grid->loader->error, ERROR_CORRUPT,
                         "%s: has no place among %" PRIu64 " tensor, %" PRIu64 " pipeline and %" PRIu64
                         " expert ranks",
                         file->path, grid->tensor_ranks, grid->pipeline_ranks, grid->expert_ranks);
    is_present[cell_of(grid, file->pipeline_rank, file->expert_rank, file->tensor_rank)] = true;
    return true;
}

static bool report_missing(const struct rank_grid *grid, uint64_t pipeline, uint64_t expert, uint64_t tensor)
{
    struct loader *loader = grid->loader;
    char pipeline_part[24] = "", expert_part[24] = "";
    if (grid->pipeline_ranks > 1)
        snprintf(pipeline_part, sizeof pipeline_part, "_%03" PRIu64, pipeline);
    if (grid->expert_ranks > 1)
        snprintf(expert_part, sizeof expert_part, "_%03" PRIu64, expert);
    return format_missing_rank(loader, grid->folder, cell_of(grid, pipeline, expert, tensor),
                               cell_count(grid),
                               arena_format(loader->arena, loader->error, "mp_rank_%02" PRIu64 "%s%s/%s",
                                            tensor, pipeline_part, expert_part, file_name));
}

static bool report_missing_experts(const struct rank_grid *grid, uint64_t pipeline, uint64_t expert)
{
    char what[96];
    snprintf(what, sizeof what, "expert rank %" PRIu64 " of pipeline stage %" PRIu64, expert, pipeline);
    return format_missing_file(grid->folder, what, grid->loader->error);
}

/* Where experts are cut otherwise than the rest, not every pair of ranks writes, and joining finds the gaps.
 */
static bool check_stage(const struct rank_grid *grid, uint64_t pipeline, const bool *is_present)
{
    bool needs_all = grid->expert_tensor_ranks == grid->tensor_ranks || grid->expert_ranks == 1;
    for (uint64_t expert = 0; expert < grid->expert_ranks; expert++) {
        uint64_t found = 0;
        for (uint64_t tensor = 0; tensor < grid->tensor_ranks; tensor++) {
            bool is_there = is_present[cell_of(grid, pipeline, expert, tensor)];
            if (!is_there && needs_all)
                return report_missing(grid, pipeline, expert, tensor);
            found += is_there;
        }
        if (!found)
            return report_missing_experts(grid, pipeline, expert);
    }
    return true;
}

static bool read_sizes(struct rank_grid *grid, const struct settings *settings)
{
    struct loader *loader = grid->loader;
    if (settings_size(settings, "gtp_weight_remat_size", 1) > 1 ||
        settings_size(settings, "expert_gtp_weight_remat_size", 1) > 1 ||
        settings_is_on(settings, "moe_extended_tp"))
        return error_set(loader->error, ERROR_UNSUPPORTED,
                         "%s: its weights are cut over more ranks than its folders name", grid->folder->path);
    grid->tensor_ranks = settings_size(settings, "tensor_model_parallel_size", 1);
    grid->pipeline_ranks = settings_size(settings, "pipeline_model_parallel_size", 1);
    grid->expert_ranks = settings_size(settings, "expert_model_parallel_size", 1);
    grid->expert_tensor_ranks = settings_size(settings, "expert_tensor_parallel_size", grid->tensor_ranks);
    return format_check_ranks(loader, grid->folder, (int64_t)grid->expert_tensor_ranks) &&
           format_check_ranks(loader, grid->folder, (int64_t)(grid->tensor_ranks * grid->pipeline_ranks)) &&
           format_check_ranks(loader, grid->folder, (int64_t)cell_count(grid));
}

bool rank_grid_place(struct rank_grid *grid, const struct settings *settings)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    bool *is_present = read_sizes(grid, settings)
                           ? arena_array(&scratch, cell_count(grid), sizeof(bool), grid->loader->error)
                           : NULL;
    if (!is_present)
        return false;
    vector_each (file, &grid->files)
        if (!place_file(grid, file, is_present))
            return false;
    for (uint64_t pipeline = 0; pipeline < grid->pipeline_ranks; pipeline++)
        if (!check_stage(grid, pipeline, is_present))
            return false;
    return true;
}

/* Tensor ranks vary fastest and, by default, pipeline ranks slowest. */
static bool is_in_own_folder(const struct rank_grid *grid, const struct rank_file *file,
                             const struct settings *settings)
{
    uint64_t writer = (uint64_t)file->writer,
             per_stage = settings_size(settings, "world_size", 0) / grid->pipeline_ranks;
    bool knows_stage = per_stage && !settings_is_on(settings, "use_tp_pp_dp_mapping");
    /* Before experts had a tensor-parallel size of their own, context ranks came before expert ranks. */
    uint64_t per_expert = settings_get(settings, "expert_tensor_parallel_size")
                              ? grid->expert_tensor_ranks
                              : grid->tensor_ranks * settings_size(settings, "context_parallel_size", 1);
    return writer % grid->tensor_ranks == file->tensor_rank &&
           writer / per_expert % grid->expert_ranks == file->expert_rank &&
           (!knows_stage || writer / per_stage == file->pipeline_rank);
}

/* A converter writes every file as one rank. So would a file that was copied over all the others. */
static bool check_converted(const struct rank_grid *grid)
{
    struct loader *loader = grid->loader;
    const struct rank_file *first = grid->files.items;
    for (const struct rank_file *file = first + 1; file < first + grid->files.count; file++) {
        bool is_copy = false;
        if (first->witness && file->witness &&
            !array_starts_match(first->witness, file->witness, loader->read, &is_copy, loader->error))
            return false;
        if (is_copy)
            return error_set(loader->error, ERROR_CORRUPT, "%s: is a copy of %s", file->path, first->path);
    }
    return true;
}

bool rank_grid_check_writers(const struct rank_grid *grid, const struct settings *settings)
{
    bool has_one_writer = true;
    vector_each (file, &grid->files)
        has_one_writer &= file->writer == grid->files.items[0].writer;
    if (has_one_writer)
        return check_converted(grid);
    vector_each (file, &grid->files)
        if (file->writer < 0 || !is_in_own_folder(grid, file, settings))
            return error_set(grid->loader->error, ERROR_CORRUPT,
                             "%s: was written by rank %" PRId64 ", whose folder is another", file->path,
                             file->writer);
    return true;
}
