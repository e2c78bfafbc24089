#include "container/safetensors.h"

#include "base/cursor.h"
#include "base/text.h"
#include "container/json.h"

#include <stdlib.h>
#include <string.h>

static bool parse_shape(const cJSON *list, struct shape *shape, struct error *error)
{
    const cJSON *size;
    if (!cJSON_IsArray(list))
        return error_set(error, ERROR_CORRUPT, "has no shape");
    cJSON_ArrayForEach (size, list)
        if (!shape_append(shape, json_integer(size, -1), error))
            return false;
    return true;
}

/* Values of 4 bits are counted in pairs here, as torch counts them. */
static bool pair_up(struct shape *shape, struct error *error)
{
    if (!shape->rank || shape->dims[shape->rank - 1] % 2)
        return error_set(error, ERROR_UNSUPPORTED, "its rows of 4-bit values are not whole bytes");
    shape->dims[shape->rank - 1] /= 2;
    return true;
}

static bool parse_tensor(const cJSON *entry, const struct file *file, uint64_t data_start,
                         struct stored_tensor *tensor, struct error *error)
{
    const char *dtype = json_text(entry, "dtype");
    if (!(tensor->dtype = dtype_parse(dtype, SPELLING_SAFETENSORS)))
        return error_set(error, ERROR_UNSUPPORTED, "has the type %s, which torch does not have",
                         dtype ? dtype : "null");
    if (!parse_shape(json_get(entry, "shape"), &tensor->shape, error) ||
        (tensor->dtype == DTYPE_F4_PAIR && !pair_up(&tensor->shape, error)))
        return false;
    const cJSON *range = json_get(entry, "data_offsets");
    int64_t begin = json_integer(cJSON_GetArrayItem(range, 0), -1),
            end = json_integer(cJSON_GetArrayItem(range, 1), -1);
    uint64_t count = shape_count(&tensor->shape);
    if (begin < 0 || end < begin || count > MAX_ELEMENTS ||
        (uint64_t)(end - begin) != count * dtype_size(tensor->dtype))
        return error_set(error, ERROR_CORRUPT, "its byte range does not fit its shape");
    tensor->strides = shape_strides(&tensor->shape);
    tensor->blob = (struct blob){ .file = file,
                                  .offset = data_start + (uint64_t)begin,
                                  .size = (uint64_t)(end - begin) };
    return true;
}

static int compare_positions(const void *a, const void *b)
{
    const struct blob *x = &((const struct safetensors_entry *)a)->tensor.blob;
    const struct blob *y = &((const struct safetensors_entry *)b)->tensor.blob;
    return x->offset != y->offset ? (x->offset < y->offset ? -1 : 1)
                                  : (x->size > y->size) - (x->size < y->size);
}

static bool check_tiling(struct safetensors *opened, const struct file *file, uint64_t position,
                         struct error *error)
{
    if (opened->entries.count)
        qsort(opened->entries.items, opened->entries.count, sizeof *opened->entries.items, compare_positions);
    vector_each (entry, &opened->entries) {
        if (entry->tensor.blob.offset != position)
            return error_set(error, ERROR_CORRUPT, "has a gap or an overlap before %s", entry->name);
        position += entry->tensor.blob.size;
        if (position > file->size)
            return error_set(error, ERROR_INCOMPLETE, "is cut short at %" PRIu64 " bytes, inside %s",
                             file->size, entry->name);
    }
    return position == file->size || error_set(error, ERROR_CORRUPT, "has bytes after its last tensor");
}

static bool parse_corners(struct safetensors *opened, const char *text, struct error *error)
{
    CLEANUP(json_free) cJSON *corners = json_parse(text, strlen(text), error);
    const cJSON *corner;
    if (!corners)
        return error_prefix(error, "DCP_SHARDING_INFO");
    cJSON_ArrayForEach (corner, corners) {
        struct safetensors_entry *entry = corner->string ? map_get(&opened->by_name, corner->string) : NULL;
        if (!entry)
            continue;
        entry->is_slice = true;
        if (!parse_shape(json_get(corner, "saved_offsets"), &entry->corner, error))
            return error_prefix(error, "DCP_SHARDING_INFO: %s", entry->name);
    }
    return true;
}

static bool parse_header(struct safetensors *opened, const cJSON *header, const struct file *file,
                         uint64_t data_start, struct arena *arena, struct error *error)
{
    const cJSON *item;
    if (!cJSON_IsObject(header))
        return error_set(error, ERROR_CORRUPT, "is not a safetensors file");
    cJSON_ArrayForEach (item, header) {
        if (text_equals(item->string, "__metadata__"))
            continue;
        struct safetensors_entry entry = { .name = arena_string(arena, item->string, strlen(item->string),
                                                                error) };
        if (!entry.name || !parse_tensor(item, file, data_start, &entry.tensor, error) ||
            !vector_push(arena, &opened->entries, entry, error))
            return error_prefix(error, "%s", item->string);
    }
    if (!check_tiling(opened, file, data_start, error))
        return false;
    vector_each (entry, &opened->entries)
        if (!map_put(&opened->by_name, arena, entry->name, entry, error))
            return false;
    const char *corners = json_text(json_get(header, "__metadata__"), "DCP_SHARDING_INFO");
    return !corners || parse_corners(opened, corners, error);
}

bool safetensors_open(struct safetensors *opened, const struct file *file, uint64_t start,
                      struct arena *arena, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    uint8_t prefix[8];
    *opened = (struct safetensors){ 0 };
    if (!file_check_downloaded(file, error) || !file_read(file, start, sizeof prefix, prefix, error))
        return false;
    uint64_t size = little_endian(prefix, sizeof prefix);
    if (size > SAFETENSORS_MAX_HEADER_BYTES)
        return error_set(error, ERROR_CORRUPT, "%s: is not a safetensors file", file->path);
    const char *text = file_load(file, start + sizeof prefix, size, &scratch, error);
    if (!text)
        return false;
    CLEANUP(json_free) cJSON *header = json_parse(text, size, error);
    return (header && parse_header(opened, header, file, start + sizeof prefix + size, arena, error)) ||
           error_prefix(error, "%s", file->path);
}

bool safetensors_open_path(struct safetensors *opened, struct file_set *files, const char *path,
                           struct arena *arena, struct error *error)
{
    const struct file *file = file_open(files, path, error);
    return file && safetensors_open(opened, file, 0, arena, error);
}
