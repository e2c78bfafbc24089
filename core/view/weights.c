/* Order, spelling and padding are the safetensors library's, so a file is the one that it would write. */
#include "view/weights.h"

#include "container/json.h"
#include "container/safetensors.h"

#include <stdlib.h>
#include <string.h>

static int compare_tensors(const void *a, const void *b)
{
    const struct tensor *x = *(struct tensor *const *)a, *y = *(struct tensor *const *)b;
    return x->values->dtype != y->values->dtype ? (int)y->values->dtype - (int)x->values->dtype
                                                : strcmp(x->name, y->name);
}

static bool describe_tensor(cJSON *header, const struct tensor *tensor, uint64_t offset, struct error *error)
{
    const struct array *values = tensor->values;
    struct shape shape = values->shape;
    if (values->dtype == DTYPE_F4_PAIR) {
        if (!shape.rank)
            return error_set(error, ERROR_UNSUPPORTED, "%s: safetensors cannot hold a 4-bit scalar",
                             tensor->name);
        shape.dims[shape.rank - 1] *= 2;
    }
    cJSON *entry = cJSON_CreateObject();
    return json_add(header, tensor->name, entry, error) &&
           json_add(entry, "dtype", cJSON_CreateString(dtype_name(values->dtype, SPELLING_SAFETENSORS)),
                    error) &&
           json_add(entry, "shape", json_create_shape(&shape), error) &&
           json_add(entry, "data_offsets", json_create_shape(SHAPE(offset, offset + array_bytes(values))),
                    error);
}

static const struct array *make_header(struct tensor *const *tensors, size_t count, struct arena *arena,
                                       struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    CLEANUP(json_free) cJSON *header = cJSON_CreateObject();
    if (!json_add(header, "__metadata__", cJSON_CreateRaw("{\"format\":\"pt\"}"), error))
        return NULL;
    for (uint64_t i = 0, offset = 0; i < count; offset += array_bytes(tensors[i++]->values))
        if (!describe_tensor(header, tensors[i], offset, error))
            return NULL;
    const char *text = json_print(header, false, &scratch, error);
    uint64_t size = text ? divide_up(strlen(text), 8) * 8 : 0;
    char *bytes = text ? arena_array(arena, 1, sizeof size + size, error) : NULL;
    if (!bytes)
        return NULL;
    for (size_t i = 0; i < sizeof size; i++)
        bytes[i] = (char)(size >> 8 * i);
    memset(bytes + sizeof size, ' ', size);
    mempcpy(bytes + sizeof size, text, strlen(text));
    return array_memory(bytes, sizeof size + size, arena, error);
}

static bool add_file(struct node *folder, const char *name, struct tensor **tensors, size_t count,
                     struct arena *arena, struct error *error)
{
    qsort(tensors, count, sizeof *tensors, compare_tensors);
    struct node *file = node_add(folder, name, NODE_FILE, arena, error);
    if (!node_append(file, make_header(tensors, count, arena, error), NULL, arena, error))
        return false;
    for (size_t i = 0; i < count; i++)
        if (!node_append(file, tensors[i]->values, tensors[i]->name, arena, error))
            return false;
    return true;
}

/* How many of the tensors fit in one file. At least one always does. */
static size_t fill_shard(struct tensor *const *tensors, size_t count, uint64_t max_shard_bytes)
{
    enum { MAX_ENTRY_BYTES = 100, MAX_ESCAPE_BYTES = 6, MAX_DIMENSION_BYTES = 16 };
    uint64_t data = 0, header = MAX_ENTRY_BYTES;
    for (size_t i = 0; i < count; i++) {
        data += array_bytes(tensors[i]->values);
        header += MAX_ENTRY_BYTES + MAX_DIMENSION_BYTES * (uint64_t)tensors[i]->values->shape.rank;
        for (const char *at = tensors[i]->name; *at; at++)
            header += (unsigned char)*at < ' ' || *at == '"' || *at == '\\' ? MAX_ESCAPE_BYTES : 1;
        if (i && (data > max_shard_bytes || header > SAFETENSORS_MAX_HEADER_BYTES))
            return i;
    }
    return count;
}

static const char *add_shards(struct node *folder, const char *stem, struct tensor **tensors, size_t count,
                              uint64_t max_shard_bytes, size_t shards, struct arena *arena,
                              struct error *error)
{
    CLEANUP(json_free) cJSON *index = cJSON_CreateObject();
    cJSON *metadata = cJSON_AddObjectToObject(index, "metadata"),
          *files = cJSON_AddObjectToObject(index, "weight_map");
    uint64_t total = 0;
    for (size_t shard = 1, size; count; shard++, tensors += size, count -= size) {
        const char *name = arena_format(arena, error, "%s-%05zu-of-%05zu.safetensors", stem, shard, shards);
        size = fill_shard(tensors, count, max_shard_bytes);
        if (!add_file(folder, name, tensors, size, arena, error))
            return NULL;
        for (size_t i = 0; i < size; i++) {
            total += array_bytes(tensors[i]->values);
            if (!json_add(files, tensors[i]->name, cJSON_CreateString(name), error))
                return NULL;
        }
    }
    const char *name = arena_format(arena, error, "%s.safetensors.index.json", stem);
    return json_add(metadata, "total_size", json_create_integer((int64_t)total), error) &&
                   node_add_text(folder, name, json_print(index, true, arena, error), arena, error)
               ? name
               : NULL;
}

const char *weights_add(struct node *folder, const char *stem, struct tensor *const *tensors, size_t count,
                        uint64_t max_shard_bytes, struct arena *arena, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct tensor **sorted = arena_copy(&scratch, tensors, count * sizeof *tensors, error);
    size_t shards = 0;
    if (!sorted || !stem)
        return NULL;
    for (size_t done = 0; done < count; shards++)
        done += fill_shard(tensors + done, count - done, max_shard_bytes);
    if (shards > 1)
        return add_shards(folder, stem, sorted, count, max_shard_bytes, shards, arena, error);
    const char *name = arena_format(arena, error, "%s.safetensors", stem);
    return add_file(folder, name, sorted, count, arena, error) ? name : NULL;
}
