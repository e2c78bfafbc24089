/* Reads DCP's metadata into entries. */
#include "format/pytorch/dcp.h"

#include "base/text.h"

#include <stdlib.h>
#include <string.h>

bool dcp_probe(const struct folder *folder)
{
    return folder_file(folder, ".metadata") || folder_match(folder, "__#.metadata") ||
           folder_match(folder, "*.distcp");
}

static int compare_corners(const void *a, const void *b)
{
    const struct shape *x = ((const struct dcp_chunk *)a)->corner, *y = ((const struct dcp_chunk *)b)->corner;
    for (unsigned d = 0; x != y && d < x->rank && d < y->rank; d++)
        if (x->dims[d] != y->dims[d])
            return x->dims[d] < y->dims[d] ? -1 : 1;
    return (int)x->rank - (int)y->rank;
}

static const struct shape *read_shape(struct dcp *dcp, const struct value *list)
{
    struct shape shape;
    struct error *error = dcp->loader->error;
    return value_shape(list, &shape, error) ? shape_pool_add(&dcp->shapes, &shape, error) : NULL;
}

static void add_chunk(struct dcp_entry *entry, struct chunk_record record)
{
    if (shape_count(record.sizes))
        entry->chunks.items[entry->chunks.count++] =
            (struct dcp_chunk){ .corner = record.corner, .sizes = record.sizes };
}

static size_t count_chunks(const struct dcp_records *records, const struct value *chunks)
{
    size_t count = 0;
    for (size_t i = 0; i < value_length(chunks); i++) {
        const struct record_run *run = dcp_records_run(records, value_at(chunks, i));
        count += run ? run->chunks.count : 1;
    }
    return count;
}

static bool make_room_for_chunks(struct dcp *dcp, const struct dcp_records *records, struct dcp_entry *entry,
                                 const struct value *chunks)
{
    struct loader *loader = dcp->loader;
    size_t count = count_chunks(records, chunks);
    if (count <= entry->chunks.capacity - entry->chunks.count)
        return true;
    entry->chunks.capacity = 2 * entry->chunks.count + count;
    struct dcp_chunk *larger =
        arena_array(loader->arena, entry->chunks.capacity, sizeof *larger, loader->error);
    if (larger && entry->chunks.count)
        memcpy(larger, entry->chunks.items, entry->chunks.count * sizeof *larger);
    return (entry->chunks.items = larger) != NULL;
}

static bool read_chunks(struct dcp *dcp, const struct dcp_records *records, struct dcp_entry *entry,
                        const struct value *chunks)
{
    entry->first_own = entry->next = entry->chunks.count;
    if (!make_room_for_chunks(dcp, records, entry, chunks))
        return false;
    for (size_t i = 0; i < value_length(chunks); i++) {
        const struct record_run *run = dcp_records_run(records, value_at(chunks, i));
        struct chunk_record record;
        for (size_t k = 0; run && k < run->chunks.count; k++)
            add_chunk(entry, run->chunks.items[k]);
        if (run)
            continue;
        if (!(record.corner = read_shape(dcp, value_get(value_at(chunks, i), "offsets"))) ||
            !(record.sizes = read_shape(dcp, value_get(value_at(chunks, i), "sizes"))))
            return false;
        add_chunk(entry, record);
    }
    size_t count = entry->chunks.count - entry->first_own, sorted = 1;
    struct dcp_chunk *own = count ? entry->chunks.items + entry->first_own : NULL;
    while (sorted < count && compare_corners(&own[sorted - 1], &own[sorted]) <= 0)
        sorted++;
    if (sorted < count)
        qsort(own, count, sizeof *own, compare_corners);
    return true;
}

static bool read_entry(struct dcp *dcp, const struct dcp_records *records, const char *key,
                       const struct value *description)
{
    struct error *error = dcp->loader->error;
    struct dcp_entry found = { .key = key, .is_tensor = value_get(description, "size") != NULL };
    const struct value *properties = value_get(description, "properties");
    const struct value *dtype = value_get(properties, "dtype");
    found.dtype_name = value_class(dtype ? dtype : value_at(value_state(properties), 0));
    if (found.is_tensor && !value_shape(value_get(description, "size"), &found.shape, error))
        return false;

    struct dcp_entry *entry = map_get(&dcp->by_key, key);
    if (!entry && (!(entry = arena_copy(&dcp->scratch, &found, sizeof found, error)) ||
                   !map_put(&dcp->by_key, &dcp->scratch, key, entry, error) ||
                   !vector_push(&dcp->scratch, &dcp->entries, entry, error)))
        return false;
    if (entry->is_tensor != found.is_tensor || !shape_equals(&entry->shape, &found.shape))
        return error_set(error, ERROR_CORRUPT, "has another shape than in an earlier rank's metadata");
    return read_chunks(dcp, records, entry, value_get(description, "chunks"));
}

static struct dcp_file *find_file(struct dcp *dcp, const char *name)
{
    struct loader *loader = dcp->loader;
    struct dcp_file *file = map_get(&dcp->files_by_name, name);
    uint64_t numbers[2];
    if (file)
        return file;
    if (strchr(name, '/'))
        return error_null(loader->error, ERROR_CORRUPT, "names the data file %s, which is outside its folder",
                          name);
    if (text_match(name, "__#_#.distcp", numbers))
        dcp->ranks = max_u64(dcp->ranks, min_u64(numbers[0], INT32_MAX) + 1);
    return (file = arena_new(loader->arena, struct dcp_file, loader->error)) &&
                   (file->name = arena_string(loader->arena, name, strlen(name), loader->error)) &&
                   map_put(&dcp->files_by_name, &dcp->scratch, file->name, file, loader->error) &&
                   vector_push(&dcp->scratch, &dcp->files, file, loader->error)
               ? file
               : NULL;
}

/* Ranks are listed in order, so it is nearly always the chunk after the last. */
static struct dcp_place *find_place(struct dcp_entry *entry, const struct shape *corner)
{
    if (!entry || !entry->is_tensor)
        return entry ? &entry->place : NULL;
    if (!corner || entry->first_own == entry->chunks.count)
        return NULL;
    struct dcp_chunk *chunks = entry->chunks.items, *chunk = chunks + entry->next;
    if (entry->next == entry->chunks.count || chunk->corner != corner)
        chunk = bsearch(&(struct dcp_chunk){ .corner = corner }, chunks + entry->first_own,
                        entry->chunks.count - entry->first_own, sizeof *chunks, compare_corners);
    entry->next = chunk ? (size_t)(chunk - chunks) + 1 : entry->next;
    return chunk ? &chunk->place : NULL;
}

static bool add_place(struct dcp *dcp, const struct place_record *record, const char *transform)
{
    struct dcp_place place = { find_file(dcp, record->file_name), record->offset, record->length, transform };
    if (!place.file)
        return false;
    place.file->least_size = max_u64(place.file->least_size, place.offset + place.length);
    struct dcp_entry *entry = map_get(&dcp->by_key, record->key);
    struct dcp_place *own = find_place(entry, record->corner);
    /* An empty chunk may share its corner with a real one, and then the longer item is the real one's. */
    if (own && (!own->file || (entry->is_tensor && place.length > own->length)))
        *own = place;
    return !entry || !dcp->loader->keeps_evidence ||
           vector_push(&dcp->scratch, &dcp->places, place, dcp->loader->error);
}

static bool read_place(struct dcp *dcp, const struct value *index, const struct value *storage)
{
    struct loader *loader = dcp->loader;
    const struct value *corner = value_get(index, "offset"),
                       *transforms = value_get(storage, "transform_descriptors");
    struct place_record record = { .key = value_text(value_get(index, "fqn")),
                                   .file_name = value_text(value_get(storage, "relative_path")),
                                   .offset = (uint64_t)value_integer(value_get(storage, "offset"), -1),
                                   .length = (uint64_t)value_integer(value_get(storage, "length"), -1) };
    if (!record.key || !record.file_name || record.offset > INT64_MAX || record.length > INT64_MAX)
        return error_set(loader->error, ERROR_CORRUPT, "its storage_data is malformed");
    if (!value_is_none(corner) && !(record.corner = read_shape(dcp, corner)))
        return error_prefix(loader->error, "%s", record.key);
    if (!value_length(transforms))
        return add_place(dcp, &record, NULL);
    const char *only = value_length(transforms) == 1 ? value_text(value_at(transforms, 0)) : NULL;
    const char *transform = arena_format(loader->arena, loader->error, "%.80s", only ? only : "chain");
    return transform && add_place(dcp, &record, transform);
}

static bool read_places(struct dcp *dcp, const struct dcp_records *records, const struct value *places)
{
    for (size_t i = 0; i < value_pairs(places); i++) {
        const struct record_run *run = dcp_records_run(records, value_key(places, i));
        if (!run && !read_place(dcp, value_key(places, i), value_item(places, i)))
            return false;
        for (size_t k = 0; run && k < run->places.count; k++)
            if (!add_place(dcp, &run->places.items[k], NULL))
                return false;
    }
    return true;
}

/* Before any is stored. A short pickle can name one run of records again and again, but a real one spends
 * dozens of bytes on each piece. */
static bool count_pieces(struct dcp *dcp, const struct dcp_records *records, const struct value *entries,
                         const struct value *places)
{
    uint64_t chunk_count = 0, place_count = 0;
    for (size_t i = 0; i < value_pairs(entries) && chunk_count <= MAX_PIECES; i++)
        chunk_count += count_chunks(records, value_get(value_item(entries, i), "chunks"));
    for (size_t i = 0; i < value_pairs(places); i++) {
        const struct record_run *run = dcp_records_run(records, value_key(places, i));
        place_count += run ? run->places.count : 1;
    }
    return format_check_pieces(dcp->pieces += chunk_count, dcp->loader->error) &&
           (chunk_count + place_count <= records->file_size ||
            error_set(dcp->loader->error, ERROR_CORRUPT, "lists more pieces than it has bytes"));
}

static bool read_tables(struct dcp *dcp, const struct dcp_records *records)
{
    const struct value *metadata = records->root;
    size_t known = dcp->entries.count;
    struct error *error = dcp->loader->error;
    const struct value *entries = value_get(metadata, "state_dict_metadata"),
                       *paths = value_get(metadata, "planner_data");
    const struct value *places = value_get(metadata, "storage_data");
    if (!value_is_dict(entries) || !value_is_dict(places))
        return error_set(error, ERROR_CORRUPT, "is not the metadata of a distributed checkpoint");
    if (!format_check_tensors(value_pairs(entries), error) || !count_pieces(dcp, records, entries, places))
        return false;
    for (size_t i = 0; i < value_pairs(entries); i++) {
        const char *key = value_text(value_key(entries, i));
        if (!key)
            return error_set(error, ERROR_CORRUPT, "has a key that is not text");
        if (!read_entry(dcp, records, key, value_item(entries, i)))
            return error_prefix(error, "%s", key);
    }
    for (size_t i = 0; i < value_pairs(paths) && dcp->entries.count > known; i++) {
        const char *key = value_text(value_key(paths, i));
        struct dcp_entry *entry = key ? map_get(&dcp->by_key, key) : NULL;
        if (entry && value_length(value_item(paths, i)))
            entry->path = value_item(paths, i);
    }
    return read_places(dcp, records, places);
}

static bool read_metadata(struct dcp *dcp, const char *path)
{
    CLEANUP(arena_destroy) struct arena parsed = { 0 };
    struct error *error = dcp->loader->error;
    const struct file *file = file_open(dcp->loader->files, path, error);
    struct dcp_records records;
    size_t known = dcp->entries.count;
    if (!file || !file_check_downloaded(file, error))
        return false;
    if (!dcp_records_read(&records, file, &dcp->shapes, &parsed, error) || !read_tables(dcp, &records))
        return error_prefix(error, "%s", path);
    if (dcp->entries.count == known)
        return true;
    if (!vector_push(&dcp->scratch, &dcp->parsed, parsed, error))
        return false;
    dcp->metadata = records.root;
    parsed = (struct arena){ 0 };
    return true;
}

/* Nothing records how many ranks there were, but each leaves a metadata file beside its data. */
static bool read_rank_metadata(struct dcp *dcp)
{
    uint64_t numbers[2], ranks = 0;
    vector_each (entry, &dcp->folder->entries)
        if (text_match(entry->name, "__#.metadata", numbers) ||
            text_match(entry->name, "__#_#.distcp", numbers))
            ranks = max_u64(ranks, min_u64(numbers[0], INT32_MAX) + 1);
    if (!format_check_ranks(dcp->loader, dcp->folder, (int64_t)ranks))
        return false;
    for (uint64_t rank = 0; rank < ranks; rank++) {
        const char *name = arena_format(&dcp->scratch, dcp->loader->error, "__%" PRIu64 ".metadata", rank);
        const char *path = folder_file(dcp->folder, name);
        if (!(path ? read_metadata(dcp, path)
                   : format_missing_rank(dcp->loader, dcp->folder, rank, ranks, name)))
            return false;
    }
    return true;
}

bool dcp_open(struct dcp *dcp, struct loader *loader, const struct folder *folder)
{
    const char *path = folder_file(folder, ".metadata");
    *dcp = (struct dcp){ .loader = loader, .folder = folder, .shapes.arena = loader->arena, .ranks = 1 };
    dcp->is_per_rank = !path && folder_match(folder, "__#.metadata");
    if (!path && !dcp->is_per_rank) {
        error_set(loader->error, ERROR_INCOMPLETE, "%s: .metadata is missing", folder->path);
        return error_hint(loader->error, "It is written last, so the save may still be running. It is also a "
                                         "hidden file, which `cp *` leaves out.");
    }
    return (path ? read_metadata(dcp, path) : read_rank_metadata(dcp)) &&
           format_check_ranks(loader, folder, (int64_t)dcp->ranks);
}

void dcp_close(struct dcp *dcp)
{
    vector_each (arena, &dcp->parsed)
        arena_destroy(arena);
    arena_destroy(&dcp->scratch);
}
