/* DCP's Hugging Face writer: safetensors files of boxes, with no record of whole shapes. */
#include "base/text.h"
#include "catalog/sample.h"
#include "catalog/tiling.h"
#include "container/safetensors.h"
#include "format/rank_traces.h"
#include "format/replicas.h"
#include "format/state_dict.h"
#include "io/advice.h"

#include <stdio.h>

static const char pattern[] = "shard-#-model-#-of-#.safetensors";

struct pieces {
    const char *name;
    box_list boxes;
    struct shape shape;
};

struct collector {
    struct loader *loader;
    struct arena *scratch;
    VECTOR(struct pieces *) tensors;
    struct map by_name;
    rank_trace_list traces;
};

static bool probe(const struct folder *folder)
{
    return folder_match(folder, pattern) != NULL;
}

static bool add_piece(struct collector *collector, const struct safetensors_entry *entry)
{
    struct error *error = collector->loader->error;
    struct pieces *pieces =
        map_ensure(&collector->by_name, collector->scratch, entry->name, sizeof *pieces, error);
    if (!pieces || (!pieces->name && !vector_push(collector->scratch, &collector->tensors, pieces, error)))
        return false;
    struct box box = { array_stored(&entry->tensor, collector->loader->arena, error), entry->corner };
    box.corner.rank = entry->is_slice ? box.corner.rank : entry->tensor.shape.rank;
    pieces->name = entry->name;
    pieces->shape.rank = entry->tensor.shape.rank;
    for (unsigned d = 0; d < pieces->shape.rank; d++)
        pieces->shape.dims[d] =
            max_u64(pieces->shape.dims[d], box.corner.dims[d] + entry->tensor.shape.dims[d]);
    return box.values && vector_push(collector->scratch, &pieces->boxes, box, error);
}

static bool add_file(struct collector *collector, const char *path)
{
    struct loader *loader = collector->loader;
    struct safetensors header;
    if (!safetensors_open_path(&header, loader->files, path, collector->scratch, loader->error))
        return false;
    vector_each (entry, &header.entries)
        if (!add_piece(collector, entry))
            return false;
    const struct stored_tensor *largest = NULL;
    vector_each (entry, &header.entries)
        largest = largest && shape_count(&largest->shape) >= shape_count(&entry->tensor.shape)
                      ? largest
                      : &entry->tensor;
    if (!largest)
        return true;
    struct rank_trace trace = { .file = largest->blob.file };
    const struct array *values = array_stored(largest, collector->scratch, loader->error);
    return values && array_fingerprint(values, loader->read, &trace.fingerprint, loader->error) &&
           vector_push(collector->scratch, &collector->traces, trace, loader->error);
}

/* A rank skips a file that it has nothing for, but some rank writes each. */
static bool check_every_part(struct loader *loader, const struct folder *folder, const struct map *parts,
                             uint64_t files)
{
    char text[96];
    for (uint64_t file = 1; file <= files; file++) {
        snprintf(text, sizeof text, "%" PRIu64, file);
        if (map_get(parts, text))
            continue;
        snprintf(text, sizeof text, "shard-*-model-%05" PRIu64 "-of-%05" PRIu64 ".safetensors", file, files);
        return format_missing_file(folder, text, loader->error);
    }
    return true;
}

static bool load(struct loader *loader, const struct folder *folder)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct collector collector = { .loader = loader, .scratch = &scratch };
    struct map parts = { 0 };
    text_list paths = { 0 };
    uint64_t numbers[3], ranks = 0, files = 0;
    vector_each (entry, &folder->whole->entries) {
        if (!text_match(entry->name, pattern, numbers))
            continue;
        if (files && numbers[2] != files)
            return error_set(loader->error, ERROR_CORRUPT,
                             "%s: is from another save than the files beside it", entry->path);
        ranks = max_u64(ranks, min_u64(numbers[0], INT32_MAX));
        files = numbers[2];
        const char *part = arena_format(&scratch, loader->error, "%" PRIu64, numbers[1]);
        if (!part || !map_put(&parts, &scratch, part, part, loader->error) ||
            !vector_push(&scratch, &paths, entry->path, loader->error))
            return false;
    }
    if (!format_check_ranks(loader, folder, (int64_t)ranks) ||
        !check_every_part(loader, folder->whole, &parts, files))
        return false;
    files_open_ahead(loader->files, &paths);
    vector_each (path, &paths)
        if (!add_file(&collector, *path))
            return false;
    if (!rank_traces_check_copies(&collector.traces, loader->error) ||
        !rank_traces_note_times(&collector.traces, loader->catalog, loader->error))
        return false;
    vector_each (each, &collector.tensors) {
        const struct pieces *pieces = *each;
        const struct array *values = array_from_boxes(pieces->boxes.items[0].values->dtype, &pieces->shape,
                                                      &pieces->boxes, true, loader->arena, loader->error);
        if (!catalog_add(loader->catalog, name_unwrap(pieces->name, &scratch, loader->error), values,
                         loader->error) ||
            !replicas_add_boxes(loader, pieces->name, &pieces->boxes, true))
            return error_prefix(loader->error, "%s", folder->path);
    }
    loader->catalog->format = "DCP Hugging Face writer";
    loader->catalog->ranks = ranks;
    loader->catalog->has_guessed_shapes = true;
    return true;
}

const struct format dcp_hub_writer_format = { probe, load, "shard-*.safetensors", false };
