/* Reads DCP's items. Each is a whole torch.save archive inside a data file, so finding a chunk's data costs
 * a read, and waits for the chunk's first use. */
#include "format/pytorch/dcp.h"

#include "base/parallel.h"
#include "base/text.h"
#include "catalog/prefetch.h"
#include "catalog/tiling.h"
#include "container/safetensors.h"
#include "container/torch_file.h"
#include "container/torch_tensor.h"
#include "format/replicas.h"
#include "io/advice.h"

#include <xxhash.h>

struct item {
    struct blob archive;
    _Atomic(const struct array *) tensor;
};

static const struct file *open_data_file(const struct dcp *dcp, struct dcp_file *data, struct error *error)
{
    if (data->file)
        return data->file;
    const char *path = folder_file(dcp->folder, data->name);
    if (!path && !format_missing_file(dcp->folder, data->name, error))
        return NULL;
    const struct file *file = file_open(dcp->loader->files, path, error);
    if (file && file->size < data->least_size && file_check_downloaded(file, error))
        error_set(error, ERROR_INCOMPLETE, "%s: is cut short: it has %" PRIu64 " of %" PRIu64 " bytes", path,
                  file->size, data->least_size);
    return data->file = file && file->size >= data->least_size ? file : NULL;
}

static bool check_file(void *context, size_t index, struct error *error)
{
    struct dcp *dcp = context;
    return open_data_file(dcp, dcp->files.items[index], error) != NULL;
}

static bool check_transform(const struct dcp_place *place, struct error *error)
{
    return !place->transform || text_equals(place->transform, "stream.zstd/1") ||
           error_set(error, ERROR_UNSUPPORTED,
                     "is stored through the extension %s, which ckptfs does not have", place->transform);
}

/* The place's file must be open. */
static bool locate_archive(const struct dcp_place *place, struct blob *archive, struct arena *arena,
                           struct error *error)
{
    *archive = (struct blob){ .file = place->file->file, .offset = place->offset, .size = place->length };
    if (!place->transform)
        return true;
    if (!check_transform(place, error))
        return false;

    /* The size bounds what its metadata can make us serve. */
    struct zstd_frame frame = { archive->file, archive->offset, archive->size };
    *archive = (struct blob){ .kind = BLOB_COMPRESSED,
                              .file = frame.file,
                              .size = min_u64(frame.size, MAX_ELEMENTS) * ZSTD_MOST_RATIO,
                              .frame = arena_copy(arena, &frame, sizeof frame, error) };
    return archive->frame != NULL;
}

static bool keep_items(struct dcp *dcp)
{
    struct loader *loader = dcp->loader;
    struct blob archive;
    vector_each (place, &dcp->places)
        if (!locate_archive(place, &archive, loader->arena, loader->error) ||
            !vector_push(loader->arena, &loader->catalog->evidence.items, archive, loader->error))
            return false;
    return true;
}

bool dcp_check_files(struct dcp *dcp)
{
    if (dcp->has_checked_files)
        return true;
    dcp->has_checked_files =
        parallel_run(dcp->files.count, IO_THREADS, check_file, dcp, dcp->loader->error) &&
        (!dcp->loader->keeps_evidence || keep_items(dcp));
    return dcp->has_checked_files;
}

void dcp_prefetch_values(struct dcp *dcp, bool (*is_wanted)(const struct dcp *, const struct dcp_entry *))
{
    CLEANUP(prefetch_send) struct prefetch prefetch = { 0 };
    struct error ignored; /* dcp_value meets it again */
    VECTOR(const struct dcp_place *) places = { 0 };
    text_list paths = { 0 };
    if (!storage_is_slow())
        return;
    vector_each (entry, &dcp->entries) {
        const struct dcp_place *place = &(*entry)->place;
        const char *path =
            place->file && is_wanted(dcp, *entry) ? folder_file(dcp->folder, place->file->name) : NULL;
        bool is_listed = !path || (paths.count && path == paths.items[paths.count - 1]);
        if ((path && !vector_push(&prefetch.arena, &places, place, &ignored)) ||
            (!is_listed && !vector_push(&prefetch.arena, &paths, path, &ignored)))
            return;
    }
    files_open_ahead(dcp->loader->files, &paths);
    vector_each (place, &places)
        if (open_data_file(dcp, (*place)->file, &ignored))
            prefetch_add_range(&prefetch, (*place)->file->file, (*place)->offset,
                               (*place)->offset + min_u64((*place)->length, ADVICE_BYTES));
}

const struct value *dcp_value(struct dcp *dcp, const struct dcp_entry *entry)
{
    struct blob archive;
    if (!entry->place.file)
        return error_null(dcp->loader->error, ERROR_CORRUPT, "%s: its metadata gives %s no place",
                          dcp->folder->path, entry->key);
    size_t before = dcp->scratch.total;
    if (!open_data_file(dcp, entry->place.file, dcp->loader->error) ||
        !locate_archive(&entry->place, &archive, &dcp->scratch, dcp->loader->error))
        return NULL;
    const struct value *value = torch_item_parse(&archive, false, &dcp->scratch, dcp->loader->error);
    /* Entries can share one large item, or each unpack a small one. A real setting takes about 1 KiB. */
    enum { FREE_BYTES = 128 << 20, BYTES_PER_ENTRY = 8 << 10 };
    size_t most = FREE_BYTES + BYTES_PER_ENTRY * dcp->entries.count;
    if ((dcp->value_bytes += dcp->scratch.total - before) > most)
        return error_null(dcp->loader->error, ERROR_UNSUPPORTED,
                          "%s: its settings take more than the limit of %zu bytes", dcp->folder->path, most);
    return value;
}

/* Megatron's boxes have leading dimensions of 1 that its items lack. */
static bool fills_box(const struct stored_tensor *stored, enum dtype dtype, const struct shape *box)
{
    struct shape shapes[2] = { 0 };
    const struct shape *originals[2] = { &stored->shape, box };
    for (size_t i = 0; i < 2; i++)
        for (unsigned d = 0; d < originals[i]->rank; d++)
            if (originals[i]->dims[d] != 1)
                shapes[i].dims[shapes[i].rank++] = originals[i]->dims[d];
    return stored->dtype == dtype && shape_equals(&shapes[0], &shapes[1]);
}

static bool box_disagrees(const struct stored_tensor *stored, enum dtype dtype, const struct shape *box,
                          struct error *error)
{
    error_set(error, ERROR_CORRUPT, "%s: holds a piece of %s %s where the metadata has %s %s",
              stored->blob.file->path, dtype_name(stored->dtype, SPELLING_USER),
              shape_text(&stored->shape).text, dtype_name(dtype, SPELLING_USER), shape_text(box).text);
    return error_hint(error, "Either the file is from another save, or torch misrecorded uneven shards of "
                             "FSDP2 over tensor parallelism.");
}

static const struct array *resolve_item(const struct array *deferred, struct error *error)
{
    struct item *item = deferred->deferred.context;
    const struct array *tensor = item->tensor;
    if (tensor)
        return tensor;
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct stored_tensor stored;
    const struct value *value = torch_item_parse(&item->archive, true, &scratch, error);
    if (!value ||
        !(torch_tensor_parse(value, &stored, error) || error_prefix(error, "%s", item->archive.file->path)) ||
        !(fills_box(&stored, deferred->dtype, &deferred->shape) ||
          box_disagrees(&stored, deferred->dtype, &deferred->shape, error)))
        return NULL;

    /* The file set has the one arena that may still grow while readers run. */
    struct file_set *files = item->archive.file->set;
    pthread_mutex_lock(&files->lock);
    tensor = array_stored(&stored, &files->arena, error);
    pthread_mutex_unlock(&files->lock);
    item->tensor = tensor;
    return tensor;
}

const struct array *dcp_chunk_array(const struct dcp_chunk *chunk, enum dtype dtype, struct arena *arena,
                                    struct error *error)
{
    struct item *item = arena_new(arena, struct item, error);
    return item && locate_archive(&chunk->place, &item->archive, arena, error)
               ? array_archived(&item->archive, dtype, chunk->sizes, resolve_item, item, arena, error)
               : NULL;
}

/* With safetensors serialisation, a file's tensors are one safetensors file, which each item points to. */
static const struct array *read_safetensors_item(struct dcp *dcp, const struct dcp_chunk *chunk,
                                                 const char *key, enum dtype dtype)
{
    struct loader *loader = dcp->loader;
    const struct file *file = chunk->place.file->file;
    const struct shape *corner = chunk->corner, *sizes = chunk->sizes;
    struct safetensors *header = map_get(&dcp->safetensors, file->path);
    if (!header && (!(header = arena_new(&dcp->scratch, struct safetensors, loader->error)) ||
                    !safetensors_open(header, file, chunk->place.offset, &dcp->scratch, loader->error) ||
                    !map_put(&dcp->safetensors, &dcp->scratch, file->path, header, loader->error)))
        return NULL;
    const struct safetensors_entry *entry = map_get(&header->by_name, key);
    if (!entry || (entry->is_slice && !shape_equals(&entry->corner, corner)))
        return error_null(loader->error, ERROR_CORRUPT, "%s: does not hold its piece at %s", file->path,
                          shape_text(corner).text);
    if (!fills_box(&entry->tensor, dtype, sizes)) {
        box_disagrees(&entry->tensor, dtype, sizes, loader->error);
        return NULL;
    }
    return array_range(array_stored(&entry->tensor, loader->arena, loader->error), 0, sizes, loader->arena,
                       loader->error);
}

/* An archive has more bytes than its tensor. */
static bool is_archive(const struct dcp_chunk *chunk, enum dtype dtype)
{
    return chunk->place.transform || chunk->place.length > shape_count(chunk->sizes) * dtype_size(dtype);
}

static const struct array *read_chunk(struct dcp *dcp, const struct dcp_entry *entry,
                                      const struct dcp_chunk *chunk, enum dtype dtype)
{
    struct loader *loader = dcp->loader;
    if (!chunk->place.transform && chunk->place.length == shape_count(chunk->sizes) * dtype_size(dtype))
        return read_safetensors_item(dcp, chunk, entry->key, dtype);
    return dcp_chunk_array(chunk, dtype, loader->arena, loader->error);
}

/* torch misrecords only uneven cuts, and does so alike for every tensor that is cut alike. */
static const struct array *join_now(struct dcp *dcp, const struct dcp_entry *entry, enum dtype dtype,
                                    bool is_new_cut)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct loader *loader = dcp->loader;
    box_list boxes = { 0 };
    bool is_even = true;
    vector_each (chunk, &entry->chunks)
        is_even &= chunk->sizes == entry->chunks.items[0].sizes;
    vector_each (chunk, &entry->chunks) {
        struct box box = { read_chunk(dcp, entry, chunk, dtype), *chunk->corner };
        if (!box.values || !vector_push(&scratch, &boxes, box, loader->error))
            return NULL;
        if (box.values->kind == ARRAY_DEFERRED && ((is_new_cut && !is_even) || !is_archive(chunk, dtype)) &&
            !vector_push(&dcp->scratch, &dcp->to_check, box.values, loader->error))
            return NULL;
    }
    /* With per-rank metadata, every rank that holds a chunk saves it. */
    return !dcp->is_per_rank || replicas_add_boxes(loader, entry->key, &boxes, true)
               ? array_from_boxes(dtype, &entry->shape, &boxes, dcp->is_per_rank, loader->arena,
                                  loader->error)
               : NULL;
}

/* A tensor that is cut like one whose chunks were found to cover it. Joining its own can wait. */
struct unjoined {
    const struct dcp_chunk *chunks;
    size_t count;
    _Atomic(const struct array *) whole;
};

static const struct array *join_later(const struct array *deferred, struct arena *arena, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    const struct unjoined *unjoined = deferred->deferred.context;
    box_list boxes = { 0 };
    for (const struct dcp_chunk *chunk = unjoined->chunks; chunk < unjoined->chunks + unjoined->count;
         chunk++) {
        struct box box = { dcp_chunk_array(chunk, deferred->dtype, arena, error), *chunk->corner };
        if (!box.values || !vector_push(&scratch, &boxes, box, error))
            return NULL;
    }
    return array_from_boxes(deferred->dtype, &deferred->shape, &boxes, true, arena, error);
}

static const struct array *resolve_whole(const struct array *deferred, struct error *error)
{
    struct unjoined *unjoined = deferred->deferred.context;
    struct file_set *files = unjoined->chunks->place.file->file->set;
    const struct array *whole = unjoined->whole;
    if (whole)
        return whole;
    pthread_mutex_lock(&files->lock);
    if (!(whole = unjoined->whole))
        unjoined->whole = whole = join_later(deferred, &files->arena, error);
    pthread_mutex_unlock(&files->lock);
    return whole;
}

/* Also picks each file's witness, and finds out whether every chunk is an archive. */
static const char *describe_cut(struct dcp *dcp, const struct dcp_entry *entry, enum dtype dtype,
                                bool *are_archives)
{
    struct error *error = dcp->loader->error;
    uint64_t digest = 0;
    vector_each (chunk, &entry->chunks) {
        struct dcp_file *file = chunk->place.file;
        if (!file)
            return error_null(error, ERROR_CORRUPT, "the metadata gives its piece at %s no place",
                              shape_text(chunk->corner).text);
        if (!open_data_file(dcp, file, error) || !check_transform(&chunk->place, error))
            return NULL;
        const struct shape *box[] = { chunk->corner, chunk->sizes };
        digest = XXH3_64bits_withSeed(box, sizeof box, digest);
        if (!is_archive(chunk, dtype)) {
            *are_archives = false;
        } else if (!file->witness || chunk->place.offset > file->witness->place.offset) {
            file->witness = chunk;
            file->witness_entry = entry;
        }
    }
    return arena_format(&dcp->scratch, error, "%s %" PRIx64, shape_text(&entry->shape).text, digest);
}

const struct array *dcp_array(struct dcp *dcp, const struct dcp_entry *entry)
{
    struct loader *loader = dcp->loader;
    enum dtype dtype = dtype_parse(entry->dtype_name, SPELLING_TORCH);
    if (!dtype)
        return error_null(loader->error, ERROR_UNSUPPORTED, "has the type %s, which safetensors cannot hold",
                          entry->dtype_name ? entry->dtype_name : "None");
    bool are_archives = true;
    const char *cut = describe_cut(dcp, entry, dtype, &are_archives);
    const struct array *like = cut ? map_get(&dcp->cuts, cut) : NULL;
    if (like && are_archives && entry->chunks.count > 1 && !loader->keeps_evidence) {
        struct unjoined *unjoined =
            arena_copy(loader->arena, &(struct unjoined){ entry->chunks.items, entry->chunks.count, NULL },
                       sizeof *unjoined, loader->error);
        return unjoined
                   ? array_deferred_like(like, dtype, resolve_whole, unjoined, loader->arena, loader->error)
                   : NULL;
    }
    const struct array *whole = cut ? join_now(dcp, entry, dtype, !like) : NULL;
    return whole && (!are_archives || map_put(&dcp->cuts, &dcp->scratch, cut, whole, loader->error)) ? whole
                                                                                                     : NULL;
}
