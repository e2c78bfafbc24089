#include "format/pytorch/rank_files.h"

#include "base/text.h"
#include "catalog/sample.h"
#include "catalog/tiling.h"
#include "container/json.h"
#include "container/torch_file.h"
#include "container/torch_tensor.h"
#include "format/groups.h"
#include "format/pytorch/nested_state.h"
#include "format/pytorch/rank_family.h"
#include "format/pytorch/sharded_tensor.h"
#include "format/state_dict.h"

static const char verl_pattern[] = "model_world_size_#_rank_#.pt",
                  local_pattern[] = "pytorch_model_fsdp_rank#.bin";

struct pieces {
    struct tensor *tensor;
    struct shape shape;
    box_list boxes;
};

struct merger {
    struct loader *loader;
    const struct folder *folder;
    struct state_dict state;
    struct rank_family family;
    VECTOR(struct pieces *) sharded;
    struct map pieces, plain, replicas; /* by name; the last by name and corner */
    uint64_t piece_count;
    int64_t world_size, step;
    int64_t group_rank; /* of the file at hand, if it has flat parameters */
    VECTOR(struct blob) flat_storages;
    bool has_flat_params;
};

/* Where a mesh leaves ranks out, nothing says that they repeat it: they may hold other experts or layers. */
static bool check_replica(struct merger *merger, const char *name, const struct box *box)
{
    struct loader *loader = merger->loader;
    const char *place =
        arena_format(merger->state.scratch, loader->error, "%s %s", name, shape_text(&box->corner).text);
    const struct array *first = place ? map_get(&merger->replicas, place) : NULL;
    bool match;
    if (!first)
        return place && map_put(&merger->replicas, merger->state.scratch, place, box->values, loader->error);
    return array_starts_match(first, box->values, loader->read, &match, loader->error) &&
           (match || error_set(loader->error, ERROR_UNSUPPORTED,
                               "differs from an earlier rank's piece at the same place, %s",
                               shape_text(&box->corner).text));
}

static struct pieces *find_pieces(struct merger *merger, const char *name, const struct sharded_tensor *local)
{
    struct error *error = merger->loader->error;
    struct pieces *pieces = map_get(&merger->pieces, name);
    if (pieces)
        return shape_equals(&pieces->shape, &local->shape)
                   ? pieces
                   : error_null(error, ERROR_CORRUPT, "is %s, but %s in an earlier rank's file",
                                shape_text(&local->shape).text, shape_text(&pieces->shape).text);
    struct tensor like = { .working_dtype = local->dtype, .group = NO_GROUP };
    if (!(pieces = arena_new(merger->state.scratch, struct pieces, error)) ||
        !(pieces->tensor = catalog_add_like(merger->loader->catalog, name, &like, error)) ||
        !map_put(&merger->pieces, merger->state.scratch, pieces->tensor->name, pieces, error) ||
        !vector_push(merger->state.scratch, &merger->sharded, pieces, error) ||
        (local->shards.count &&
         !state_dict_find_tie(&merger->state, pieces->tensor, &local->shards.items[0].stored)))
        return NULL;
    pieces->shape = local->shape;
    return pieces;
}

static bool add_sharded(struct merger *merger, size_t rank, const struct state_entry *entry,
                        struct arena *scratch)
{
    struct loader *loader = merger->loader;
    struct sharded_tensor local;
    struct pieces *pieces;
    if (!sharded_tensor_parse(entry->value, &local, scratch, loader->error) ||
        !(pieces = find_pieces(merger, entry->name, &local)))
        return false;
    if (local.rank >= 0 && (size_t)local.rank != rank)
        return error_set(loader->error, ERROR_CORRUPT,
                         "was saved by rank %" PRId64 ", but its file's name gives it to rank %zu",
                         local.rank, rank);
    if ((merger->piece_count += local.shards.count) > MAX_PIECES)
        return error_set(loader->error, ERROR_UNSUPPORTED, "passes the limit of %d pieces", MAX_PIECES);
    merger->world_size = local.world_size > merger->world_size ? local.world_size : merger->world_size;
    bool is_flat = text_ends_with(entry->name, "_flat_param");
    if (is_flat)
        merger->group_rank = local.group_rank;
    vector_each (shard, &local.shards) {
        struct box box = { array_stored(&shard->stored, loader->arena, loader->error), shard->corner };
        if (!box.values || !vector_push(merger->state.scratch, &pieces->boxes, box, loader->error) ||
            ((size_t)local.group_size < merger->family.paths.count &&
             !check_replica(merger, entry->name, &box)) ||
            (is_flat &&
             !vector_push(merger->state.scratch, &merger->flat_storages, shard->stored.blob, loader->error)))
            return false;
    }
    return true;
}

static bool keep_part(struct merger *merger, const struct state_entry *entry)
{
    struct loader *loader = merger->loader;
    struct arena *scratch = merger->state.scratch;
    const struct tensor *tensor = catalog_find(loader->catalog, entry->name);
    struct plain_tensor *plain = map_get(&merger->plain, entry->name);
    struct stored_tensor stored;
    if (!tensor || (plain && (int64_t)plain->parts.count != merger->group_rank))
        return true; /* a setting, or a replica */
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
                         merger->step);
    merger->step = step;

    merger->flat_storages.count = 0;
    vector_each (entry, &model.entries) {
        merger->has_flat_params |= text_ends_with(entry->name, "_flat_param");
        /* A plain tensor among sharded ones is whole on every rank, so the first will do. */
        if (torch_is_wrapper(entry->value)) {
            if (!add_sharded(merger, rank, entry, &scratch))
                return error_prefix(error, "%s", entry->name);
        } else if (!catalog_find(loader->catalog, entry->name) &&
                   !state_dict_add(&merger->state, entry->name, entry->value)) {
            return false;
        }
    }
    vector_each (entry, &model.entries)
        if (merger->has_flat_params && !torch_is_wrapper(entry->value) && !keep_part(merger, entry))
            return error_prefix(error, "%s", entry->name);
    return true;
}

/* verl gives its optimizer every parameter, in one group, and lists them only by position. */
static bool read_verl_groups(struct merger *merger)
{
    struct loader *loader = merger->loader;
    const struct folder_entry *entry = folder_match(merger->folder, "optim_world_size_#_rank_0.pt");
    const char *config_path = folder_file(merger->folder, "fsdp_config.json");
    struct error ignored; /* the weights do not depend on these files */
    struct torch_file optimizer;
    if (!entry || !torch_file_open(&optimizer, loader->files, entry->path, merger->state.scratch, &ignored) ||
        groups_count(optimizer.root) != 1)
        return true;
    CLEANUP(json_free) cJSON *config = config_path ? json_load(loader->files, config_path, &ignored) : NULL;
    size_t parameters = 0;
    vector_each (pieces, &merger->sharded)
        parameters += !(*pieces)->tensor->tied_to;
    bool is_flattened = json_integer(json_get(config, "FSDP_version"), 0) == 1;
    if (!is_flattened && parameters != value_length(value_get(groups_at(optimizer.root, 0), "params")))
        return true;
    vector_each (pieces, &merger->sharded)
        (*pieces)->tensor->group = 0;
    return groups_add(loader->catalog, groups_at(optimizer.root, 0), loader->error);
}

/* accelerate saves the optimizer's shards beside the model's, and each lists all its groups by name. */
static bool read_named_groups(struct merger *merger)
{
    struct loader *loader = merger->loader;
    const char *path = folder_file(merger->folder, "optimizer_0_rank0.bin");
    struct error ignored; /* the weights do not depend on it */
    struct torch_file optimizer;
    return !path || !torch_file_open(&optimizer, loader->files, path, merger->state.scratch, &ignored) ||
           groups_read_named(loader, optimizer.root);
}

static bool check_world(const struct merger *merger)
{
    struct error *error = merger->loader->error;
    size_t files = merger->family.paths.count;
    if ((uint64_t)merger->world_size > files)
        return rank_family_missing(&merger->family, merger->loader, files, (uint64_t)merger->world_size);
    if (merger->sharded.count || files == 1)
        return true;
    error_set(error, ERROR_UNSUPPORTED,
              "%s: its %zu files hold plain tensors, and do not say whether those are copies or slices",
              merger->folder->path, files);
    return error_hint(error, "If each holds the whole model, name one of them.");
}

bool rank_files_load(struct loader *loader, const struct folder *folder, const char *name)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct catalog *catalog = loader->catalog;
    struct merger merger = { .loader = loader,
                             .folder = folder,
                             .state = { .loader = loader, .catalog = catalog, .scratch = &scratch } };
    uint64_t numbers[2];
    bool is_verl = text_match(name, verl_pattern, numbers);
    if (!rank_family_list(&merger.family, loader, folder, name, is_verl ? numbers[0] : 0, &scratch) ||
        !torch_files_visit(loader->files, &merger.family.paths, visit_rank, &merger, loader->error) ||
        !check_world(&merger))
        return false;
    vector_each (each, &merger.sharded) {
        struct tensor *tensor = (*each)->tensor;
        if (!(tensor->values = array_from_boxes(tensor->working_dtype, &(*each)->shape, &(*each)->boxes, true,
                                                loader->arena, loader->error)))
            return error_prefix(loader->error, "%s: %s", folder->path, tensor->name);
    }
    catalog->format = merger.has_flat_params ? "FSDP local state dict"
                      : is_verl              ? "verl FSDP"
                                             : "PyTorch shards per rank";
    catalog->ranks = merger.family.paths.count;
    catalog->step = merger.step;
    return merger.has_flat_params ? flat_params_expand(loader, folder, &merger.plain)
           : is_verl              ? read_verl_groups(&merger)
                                  : read_named_groups(&merger);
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
