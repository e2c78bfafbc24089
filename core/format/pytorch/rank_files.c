#include "format/pytorch/rank_files.h"

#include "base/text.h"
#include "container/torch_file.h"
#include "container/torch_tensor.h"
#include "format/optimizer_state.h"
#include "format/pytorch/rank_merger.h"
#include "format/replicas.h"

static const char verl_pattern[] = "model_world_size_#_rank_#.pt",
                  local_pattern[] = "pytorch_model_fsdp_rank#.bin";

struct merger {
    struct loader *loader;
    struct rank_merger ranks;
    struct map plain; /* by name */
    int64_t step;
    int64_t group_rank; /* of the file at hand, if it has flat parameters */
    VECTOR(struct blob) flat_storages;
    bool has_flat_params;
};

/* A parameter's part is told from a buffer partly by lying in a flat parameter's storage. */
static bool add_sharded(struct merger *merger, size_t rank, const struct state_entry *entry,
                        struct arena *scratch)
{
    struct sharded_tensor local;
    if (!rank_merger_add(&merger->ranks, rank, entry, &local, scratch))
        return false;
    if (!text_ends_with(entry->name, "_flat_param"))
        return true;
    merger->group_rank = local.group_rank;
    vector_each (shard, &local.shards)
        if (!vector_push(merger->ranks.state.scratch, &merger->flat_storages, shard->stored.blob,
                         merger->loader->error))
            return false;
    return true;
}

static bool keep_replica(struct loader *loader, const struct state_entry *entry, const struct array *original)
{
    return !loader->keeps_evidence || !original ||
           replicas_add(loader, (struct replica){ entry->name, original,
                                                  format_plain_tensor(loader, entry->value), true });
}

static bool keep_part(struct merger *merger, const struct state_entry *entry)
{
    struct loader *loader = merger->loader;
    struct arena *scratch = merger->ranks.state.scratch;
    const struct tensor *tensor = catalog_find(loader->catalog, entry->name);
    struct plain_tensor *plain = map_get(&merger->plain, entry->name);
    struct stored_tensor stored;
    if (plain && (uint64_t)merger->group_rank < plain->parts.count)
        return keep_replica(loader, entry, plain->parts.items[merger->group_rank]);
    if (!tensor || (plain && (int64_t)plain->parts.count != merger->group_rank))
        return true; /* a setting, or a part that the first sharding group lacks */
    if (!plain && (!(plain = arena_new(scratch, struct plain_tensor, loader->error)) ||
                   !map_put(&merger->plain, scratch, tensor->name, plain, loader->error)))
        return false;
    const struct array *part = torch_tensor_parse(entry->value, &stored, loader->error)
                                   ? array_stored(&stored, loader->arena, loader->error)
                                   : NULL;
    if (!part)
        return false;
    vector_each (storage, &merger->flat_storages)
        plain->is_view_of_flat |= blob_same(storage, &stored.blob);
    return vector_push(scratch, &plain->parts, part, loader->error);
}

static bool keep_plain(struct merger *merger, size_t rank, const struct state_entry *entry)
{
    if (merger->has_flat_params)
        return keep_part(merger, entry);
    const struct tensor *tensor = catalog_find(merger->loader->catalog, entry->name);
    return rank == 0 || !tensor || keep_replica(merger->loader, entry, tensor->values);
}

static bool visit_rank(void *context, size_t rank, const struct torch_file *file, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct merger *merger = context;
    struct loader *loader = merger->loader;
    struct found_model model;
    if (!nested_find_model(loader, file->root, &scratch, &model) ||
        (rank == 0 && !(nested_note_others(loader, &model) &&
                        state_dict_read_modules(loader->catalog, model.dict, error))))
        return false;
    int64_t step = nested_find_step(file->root);
    if (rank > 0 && step != merger->step)
        return error_set(error, ERROR_CORRUPT,
                         "is from step %" PRId64 ", but the first rank's file is from step %" PRId64, step,
                         merger->step) ||
               format_hint_one_save(error);
    merger->step = step;
    if (rank == 0 && !format_check_pieces(model.entries.count * merger->ranks.family.paths.count, error))
        return false;

    merger->flat_storages.count = 0;
    vector_each (entry, &model.entries) {
        merger->has_flat_params |= text_ends_with(entry->name, "_flat_param");
        /* A plain tensor among sharded ones is whole on every rank, so the first will do. */
        if (torch_is_wrapper(entry->value)) {
            if (!add_sharded(merger, rank, entry, &scratch))
                return error_prefix(error, "%s", entry->name);
        } else if (!catalog_find(loader->catalog, entry->name) &&
                   !state_dict_add(&merger->ranks.state, entry->name, entry->value)) {
            return false;
        }
    }
    vector_each (entry, &model.entries)
        if (!torch_is_wrapper(entry->value) && !keep_plain(merger, rank, entry))
            return error_prefix(error, "%s", entry->name);
    merger->ranks.needs_every_pickle = merger->has_flat_params || loader->keeps_evidence || step != NO_STEP;
    return true;
}

bool rank_files_load(struct loader *loader, const struct folder *folder, const char *name)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct catalog *catalog = loader->catalog;
    struct merger merger = { .loader = loader,
                             .ranks.state = { .loader = loader, .catalog = catalog, .scratch = &scratch } };
    const text_list *paths = &merger.ranks.family.paths;
    uint64_t numbers[2];
    bool is_verl = text_match(name, verl_pattern, numbers);
    if (!rank_family_list(&merger.ranks.family, loader, folder, name, is_verl ? numbers[0] : 0, &scratch) ||
        !rank_series_visit(&merger.ranks, visit_rank, &merger) || !rank_merger_finish(&merger.ranks) ||
        !rank_evidence_check(&merger.ranks))
        return false;
    if (!merger.ranks.sharded.count && paths->count > 1) {
        error_set(loader->error, ERROR_UNSUPPORTED,
                  "%s: its %zu files hold plain tensors, and do not say whether those are copies or slices",
                  folder->path, paths->count);
        return error_hint(loader->error, "If each holds the whole model, name one of them.");
    }
    catalog->format = merger.has_flat_params ? "FSDP local state dict"
                      : is_verl              ? "verl FSDP"
                                             : "PyTorch shards per rank";
    catalog->ranks = paths->count;
    catalog->step = merger.step;
    return merger.has_flat_params ? flat_params_expand(loader, folder, &merger.plain)
                                  : rank_optimizer_read(&merger.ranks);
}

static const struct folder_entry *first_rank_file(const struct folder *folder)
{
    const struct folder_entry *entry = folder_match(folder, verl_pattern);
    entry = entry ? entry : folder_match(folder, "pytorch_model_fsdp_0_rank#.bin");
    return entry ? entry : folder_match(folder, local_pattern);
}

static bool probe(const struct folder *folder)
{
    return first_rank_file(folder) != NULL;
}

static bool load(struct loader *loader, const struct folder *folder)
{
    return rank_files_load(loader, folder, first_rank_file(folder)->name);
}

const struct format rank_files_format = { probe, load,
                                          "verl's model_world_size_*.pt, pytorch_model_fsdp_rank*.bin",
                                          false };
