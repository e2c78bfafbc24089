#include "format/pytorch/rank_merger.h"

#include "catalog/sample.h"
#include "format/replicas.h"

/* Where a mesh leaves ranks out, nothing says that they repeat it: they may hold other experts or layers. */
static bool check_replica(struct rank_merger *merger, const char *name, const struct box *box)
{
    struct loader *loader = merger->state.loader;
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

static struct pieces *find_pieces(struct rank_merger *merger, const char *name,
                                  const struct sharded_tensor *local)
{
    struct error *error = merger->state.loader->error;
    struct pieces *pieces = map_get(&merger->pieces, name);
    if (pieces)
        return shape_equals(&pieces->shape, &local->shape)
                   ? pieces
                   : error_null(error, ERROR_CORRUPT, "is %s, but %s in an earlier rank's file",
                                shape_text(&local->shape).text, shape_text(&pieces->shape).text);
    struct tensor like = { .working_dtype = local->dtype, .group = NO_GROUP };
    if (!(pieces = arena_new(merger->state.scratch, struct pieces, error)) ||
        !(pieces->tensor = catalog_add_like(merger->state.catalog, name, &like, error)) ||
        !map_put(&merger->pieces, merger->state.scratch, pieces->tensor->name, pieces, error) ||
        !vector_push(merger->state.scratch, &merger->sharded, pieces, error) ||
        (local->shards.count &&
         !state_dict_find_tie(&merger->state, pieces->tensor, &local->shards.items[0].stored)))
        return NULL;
    pieces->shape = local->shape;
    return pieces;
}

bool rank_merger_add_shard(struct rank_merger *merger, struct pieces *pieces, const struct local_shard *shard,
                           int64_t group_size)
{
    struct loader *loader = merger->state.loader;
    struct box box = { array_stored(&shard->stored, loader->arena, loader->error), shard->corner };
    return box.values && format_check_pieces(++merger->piece_count, loader->error) &&
           vector_push(merger->state.scratch, &pieces->boxes, box, loader->error) &&
           ((size_t)group_size >= merger->family.paths.count ||
            check_replica(merger, pieces->tensor->name, &box));
}

bool rank_merger_add(struct rank_merger *merger, size_t rank, const struct state_entry *entry,
                     struct sharded_tensor *local, struct arena *scratch)
{
    struct loader *loader = merger->state.loader;
    struct pieces *pieces;
    if (!sharded_tensor_parse(entry->value, local, scratch, loader->error) ||
        !(pieces = find_pieces(merger, entry->name, local)))
        return false;
    if (local->rank >= 0 && (size_t)local->rank != rank)
        return error_set(loader->error, ERROR_CORRUPT,
                         "was saved by rank %" PRId64 ", but its file's name gives it to rank %zu",
                         local->rank, rank);
    merger->world_size = local->world_size > merger->world_size ? local->world_size : merger->world_size;
    vector_each (shard, &local->shards)
        if (!rank_merger_add_shard(merger, pieces, shard, local->group_size))
            return false;
    struct latest_part part = { .pieces = pieces, .local = *local };
    if (local->shards.count)
        part.stored = local->shards.items[0].stored;
    return !merger->keeps_latest || vector_push(merger->state.scratch, &merger->latest, part, loader->error);
}

bool rank_merger_finish(struct rank_merger *merger)
{
    struct loader *loader = merger->state.loader;
    size_t files = merger->family.paths.count;
    if ((uint64_t)merger->world_size > files)
        return rank_family_missing(&merger->family, loader, files, (uint64_t)merger->world_size);
    vector_each (each, &merger->sharded) {
        struct tensor *tensor = (*each)->tensor;
        if (!(tensor->values = array_from_boxes(tensor->working_dtype, &(*each)->shape, &(*each)->boxes, true,
                                                loader->arena, loader->error)))
            return error_prefix(loader->error, "%s: %s", merger->family.folder->path, tensor->name);
        if (!replicas_add_boxes(loader, tensor->name, &(*each)->boxes, false))
            return false;
    }
    return true;
}
