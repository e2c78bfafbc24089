/* Reads DCP's items. Each is a whole torch.save archive inside a data file, so finding a chunk's data costs
 * a read, and waits for the chunk's first use. */
#include "format/pytorch/dcp.h"

#include "base/parallel.h"
#include "base/text.h"
#include "catalog/tiling.h"
#include "container/safetensors.h"
#include "container/torch_file.h"
#include "container/torch_tensor.h"
#include "format/replicas.h"

#include <stdlib.h>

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

static bool locate_archive(struct dcp *dcp, const struct dcp_place *place, struct blob *archive)
{
    struct loader *loader = dcp->loader;
    const struct value *transforms = value_get(place->storage, "transform_descriptors");
    *archive = (struct blob){ .file = open_data_file(dcp, place->file, loader->error),
                              .offset = (uint64_t)value_integer(value_get(place->storage, "offset"), 0),
                              .size = (uint64_t)value_integer(value_get(place->storage, "length"), 0) };
    if (!archive->file || !value_length(transforms))
        return archive->file != NULL;
    const char *transform = value_text(value_at(transforms, 0));
    if (value_length(transforms) > 1 || !text_equals(transform, "stream.zstd/1"))
        return error_set(loader->error, ERROR_UNSUPPORTED,
                         "is stored through the extension %s, which ckptfs does not have",
                         transform && value_length(transforms) == 1 ? transform : "chain");

    /* No zstd frame grows by more than this, which bounds what its metadata can make us serve. */
    enum { MAX_ZSTD_RATIO = 1 << 15 };
    struct zstd_frame frame = { archive->file, archive->offset, archive->size };
    *archive = (struct blob){ .kind = BLOB_COMPRESSED,
                              .file = frame.file,
                              .size = min_u64(frame.size, MAX_ELEMENTS) * MAX_ZSTD_RATIO,
                              .frame = arena_copy(loader->arena, &frame, sizeof frame, loader->error) };
    return archive->frame != NULL;
}

static bool keep_items(struct dcp *dcp)
{
    struct loader *loader = dcp->loader;
    struct blob archive;
    vector_each (entry, &dcp->entries)
        vector_each (place, &(*entry)->places)
            if (!locate_archive(dcp, place, &archive) ||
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

const struct value *dcp_value(struct dcp *dcp, const struct dcp_entry *entry)
{
    struct blob archive;
    if (!entry->places.count)
        return error_null(dcp->loader->error, ERROR_CORRUPT, "%s: its metadata gives %s no place",
                          dcp->folder->path, entry->key);
    return locate_archive(dcp, entry->places.items, &archive)
               ? torch_item_parse(&archive, false, &dcp->scratch, dcp->loader->error)
               : NULL;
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

/* With safetensors serialisation, a file's tensors are one safetensors file, which each item points to. */
static const struct array *read_safetensors_item(struct dcp *dcp, const struct blob *place, const char *key,
                                                 enum dtype dtype, const struct shape *corner,
                                                 const struct shape *sizes)
{
    struct loader *loader = dcp->loader;
    struct safetensors *header = map_get(&dcp->safetensors, place->file->path);
    if (!header && (!(header = arena_new(&dcp->scratch, struct safetensors, loader->error)) ||
                    !safetensors_open(header, place->file, place->offset, &dcp->scratch, loader->error) ||
                    !map_put(&dcp->safetensors, &dcp->scratch, place->file->path, header, loader->error)))
        return NULL;
    const struct safetensors_entry *entry = map_get(&header->by_name, key);
    if (!entry || (entry->is_slice && !shape_equals(&entry->corner, corner)))
        return error_null(loader->error, ERROR_CORRUPT, "%s: does not hold its piece at %s",
                          place->file->path, shape_text(corner).text);
    if (!fills_box(&entry->tensor, dtype, sizes)) {
        box_disagrees(&entry->tensor, dtype, sizes, loader->error);
        return NULL;
    }
    return array_range(array_stored(&entry->tensor, loader->arena, loader->error), 0, sizes, loader->arena,
                       loader->error);
}

static int compare_corners(const void *a, const void *b)
{
    const struct value *x = ((const struct dcp_place *)a)->corner, *y = ((const struct dcp_place *)b)->corner;
    for (size_t d = 0; d < MAX_DIMENSIONS && (value_at(x, d) || value_at(y, d)); d++) {
        int64_t x_start = value_integer(value_at(x, d), -1), y_start = value_integer(value_at(y, d), -1);
        if (x_start != y_start)
            return x_start < y_start ? -1 : 1;
    }
    return 0;
}

/* An empty chunk may share its corner with a real one, and then the longer item is the real one's. */
static const struct dcp_place *find_place(const struct dcp_entry *entry, const struct value *corner)
{
    struct dcp_place wanted = { .corner = corner };
    const struct dcp_place *first = entry->places.items, *end = first + entry->places.count;
    const struct dcp_place *found =
        first ? bsearch(&wanted, first, entry->places.count, sizeof wanted, compare_corners) : NULL;
    while (found && found > first && compare_corners(found - 1, &wanted) == 0)
        found--;
    for (const struct dcp_place *other = found; other && other < end && compare_corners(other, &wanted) == 0;
         other++)
        if (value_integer(value_get(other->storage, "length"), 0) >
            value_integer(value_get(found->storage, "length"), 0))
            found = other;
    return found;
}

static const struct array *read_item(struct dcp *dcp, const struct dcp_entry *entry, enum dtype dtype,
                                     const struct dcp_place *place, const struct shape *corner,
                                     const struct shape *sizes)
{
    struct loader *loader = dcp->loader;
    struct item *item = arena_new(loader->arena, struct item, loader->error);
    if (!item || !locate_archive(dcp, place, &item->archive))
        return NULL;
    uint64_t bytes = shape_count(sizes) * dtype_size(dtype);
    if (item->archive.kind == BLOB_PLAIN && item->archive.size == bytes)
        return read_safetensors_item(dcp, &item->archive, entry->key, dtype, corner, sizes);
    const struct array *array =
        array_deferred(dtype, sizes, resolve_item, item, loader->arena, loader->error);
    /* One item vouches for its file. */
    const char *path = item->archive.file->path;
    if (array && (item->archive.size < bytes || !map_get(&dcp->seen, path)) &&
        !(map_put(&dcp->seen, &dcp->scratch, path, path, loader->error) &&
          vector_push(&dcp->scratch, &dcp->to_check, array, loader->error)))
        return NULL;
    return array;
}

static bool has_empty_chunk(const struct dcp_entry *entry)
{
    struct error ignored;
    struct shape sizes;
    vector_each (chunk, &entry->chunks)
        if (value_shape(value_get(*chunk, "sizes"), &sizes, &ignored) && !shape_count(&sizes))
            return true;
    return false;
}

/* With per-rank metadata, every rank that holds a chunk saves it. */
static bool keep_replicas(struct dcp *dcp, const struct dcp_entry *entry, const struct dcp_place *place,
                          const struct box *box)
{
    const char *address = arena_format(&dcp->scratch, dcp->loader->error, "%p", (const void *)place);
    if (!address || map_get(&dcp->seen, address))
        return address != NULL;
    int64_t length = value_integer(value_get(place->storage, "length"), 0);
    vector_each (other, &entry->places) {
        if (other == place || compare_corners(other, place) != 0 ||
            (value_integer(value_get(other->storage, "length"), 0) != length && has_empty_chunk(entry)))
            continue;
        const struct array *copy =
            read_item(dcp, entry, box->values->dtype, other, &box->corner, &box->values->shape);
        if (!replicas_add(dcp->loader, (struct replica){ entry->key, box->values, copy, true }))
            return false;
    }
    return map_put(&dcp->seen, &dcp->scratch, address, address, dcp->loader->error);
}

static const struct array *read_chunk(struct dcp *dcp, const struct dcp_entry *entry, enum dtype dtype,
                                      const struct value *corner_list, const struct shape *corner,
                                      const struct shape *sizes)
{
    const struct dcp_place *place = find_place(entry, corner_list);
    if (!place)
        return error_null(dcp->loader->error, ERROR_CORRUPT, "the metadata gives its piece at %s no place",
                          shape_text(corner).text);
    struct box box = { read_item(dcp, entry, dtype, place, corner, sizes), *corner };
    if (box.values && dcp->is_per_rank && dcp->loader->keeps_evidence &&
        !keep_replicas(dcp, entry, place, &box))
        return NULL;
    return box.values;
}

/* torch misrecords only uneven cuts, and does so alike for every tensor that is cut alike. */
static bool plan_checks(struct dcp *dcp, const struct dcp_entry *entry, const box_list *boxes)
{
    struct error *error = dcp->loader->error;
    bool is_even = true;
    vector_each (box, boxes)
        is_even &= shape_equals(&box->values->shape, &boxes->items[0].values->shape);
    if (is_even)
        return true;
    const char *cut = arena_format(&dcp->scratch, error, "%s %s %zu", shape_text(&entry->shape).text,
                                   shape_text(&boxes->items[0].values->shape).text, boxes->count);
    if (!cut || map_get(&dcp->seen, cut))
        return cut != NULL;
    vector_each (box, boxes)
        if (box->values->kind == ARRAY_DEFERRED &&
            !vector_push(&dcp->scratch, &dcp->to_check, box->values, error))
            return false;
    return map_put(&dcp->seen, &dcp->scratch, cut, cut, error);
}

const struct array *dcp_array(struct dcp *dcp, struct dcp_entry *entry)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct error *error = dcp->loader->error;
    enum dtype dtype = dtype_parse(entry->dtype_name, SPELLING_TORCH);
    box_list boxes = { 0 };
    if (!dtype)
        return error_null(error, ERROR_UNSUPPORTED, "has the type %s, which safetensors cannot hold",
                          entry->dtype_name ? entry->dtype_name : "None");
    if (entry->places.count)
        qsort(entry->places.items, entry->places.count, sizeof *entry->places.items, compare_corners);
    vector_each (chunk, &entry->chunks) {
        const struct value *corner = value_get(*chunk, "offsets");
        struct box box;
        struct shape sizes;
        if (!value_shape(corner, &box.corner, error) ||
            !value_shape(value_get(*chunk, "sizes"), &sizes, error))
            return NULL;
        if (shape_count(&sizes) &&
            (!(box.values = read_chunk(dcp, entry, dtype, corner, &box.corner, &sizes)) ||
             !vector_push(&scratch, &boxes, box, error)))
            return NULL;
    }
    return plan_checks(dcp, entry, &boxes)
               ? array_from_boxes(dtype, &entry->shape, &boxes, dcp->is_per_rank, dcp->loader->arena, error)
               : NULL;
}

static bool check_item(void *context, size_t index, struct error *error)
{
    return resolve_item(((struct dcp *)context)->to_check.items[index], error) != NULL;
}

bool dcp_check_items(struct dcp *dcp)
{
    return parallel_run(dcp->to_check.count, IO_THREADS, check_item, dcp, dcp->loader->error);
}
