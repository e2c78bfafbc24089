#include "container/torch_file.h"

#include "base/parallel.h"
#include "base/text.h"
#include "container/pickle.h"
#include "container/zip.h"
#include "io/advice.h"

#include <string.h>

enum { FIRST_READ_BYTES = 2048, MAX_ITEM_PICKLE_BYTES = 64 << 20, FILES_AT_ONCE = 2 * IO_THREADS };

/* The storages that one pickle names. */
struct storages {
    const struct file *file;
    struct arena *arena;
    struct map by_key; /* to the VALUE_STORAGE */
    text_list keys;
};

static size_t element_size(const char *class_name, enum dtype dtype)
{
    /* Sizes matter even for types that we refuse, since one in an optimizer must not spoil the model. */
    if (text_equals(class_name, "ComplexDoubleStorage"))
        return 16;
    return text_equals(class_name, "QInt32Storage") ? 4 : dtype_size(dtype);
}

static struct value *resolve_storage(void *context, const struct value *id, struct error *error)
{
    struct storages *storages = context;
    if (!text_equals(value_text(value_at(id, 0)), "storage"))
        return value_new(VALUE_NONE, storages->arena, error);
    const char *class_name = value_class(value_at(id, 1)), *key = value_text(value_at(id, 2));
    uint64_t count = (uint64_t)value_integer(value_at(id, 4), -1);
    if (!class_name || !key || count > MAX_ELEMENTS || !value_is_none(value_at(id, 5)))
        return error_null(error, ERROR_CORRUPT, "names a storage in a form that torch.save does not write");
    struct value *value = map_get(&storages->by_key, key);
    if (value)
        return value;

    struct torch_storage *storage = arena_new(storages->arena, struct torch_storage, error);
    if (!storage || !(value = value_new(VALUE_STORAGE, storages->arena, error)) ||
        !map_put(&storages->by_key, storages->arena, key, value, error) ||
        !vector_push(storages->arena, &storages->keys, key, error))
        return NULL;
    storage->class_name = class_name;
    storage->dtype =
        text_equals(class_name, "UntypedStorage") ? DTYPE_U8 : dtype_parse(class_name, SPELLING_STORAGE);
    storage->blob.file = storages->file;
    storage->blob.size = count * element_size(class_name, storage->dtype);
    value->external = storage;
    return value;
}

static struct torch_storage *find_storage(const struct storages *storages, const char *key)
{
    const struct value *value = key ? map_get(&storages->by_key, key) : NULL;
    return value ? value->external : NULL;
}

static bool check_byte_order(struct cursor order, struct error *error)
{
    return (order.left == 6 && memcmp(order.next, "little", 6) == 0) ||
           error_set(error, ERROR_UNSUPPORTED, "was saved on a big-endian machine");
}

static bool locate_members(struct storages *storages, const struct zip *zip, bool has_checksums,
                           struct error *error)
{
    vector_each (key, &storages->keys) {
        const char *name = arena_format(storages->arena, error, "data/%s", *key);
        if (!name)
            return false;
        const struct zip_member *member = map_get(&zip->members, name);
        struct torch_storage *storage = find_storage(storages, *key);
        if (!member || member->size < storage->blob.size)
            return error_set(error, ERROR_CORRUPT, "its storage %s is missing or too small", *key);
        if (has_checksums && member->size && !member->crc)
            return error_set(error, ERROR_UNSUPPORTED, "was saved under skip_data, so it holds no weights");
        storage->blob.kind = BLOB_ZIP_MEMBER;
        storage->blob.offset = member->header_offset;
        storage->is_located = true;
    }
    return true;
}

static bool open_zip(struct torch_file *opened, struct arena *arena, struct error *error)
{
    const struct file *file = opened->file;
    struct zip zip;
    if (!zip_open(&zip, file, arena, error))
        return false;
    const struct zip_member *pickle = map_get(&zip.members, "data.pkl"),
                            *order = map_get(&zip.members, "byteorder");
    if (!pickle || map_get(&zip.members, "constants.pkl"))
        return error_set(error, ERROR_UNSUPPORTED, "%s: is %s, not a file of torch.save", file->path,
                         pickle ? "a TorchScript program" : "some other zip");
    opened->saved_as = text_equals(zip.folder, "archive") ? NULL : zip.folder;

    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct cursor in, order_text;
    if (!zip_load(pickle, file, &in, &scratch, error) ||
        (order && !zip_load(order, file, &order_text, &scratch, error)))
        return false;
    struct storages storages = { .file = file, .arena = arena };
    if ((!order || check_byte_order(order_text, error)) &&
        (opened->root = pickle_parse(&in, resolve_storage, &storages, arena, error)) &&
        locate_members(&storages, &zip, pickle->crc != 0, error))
        return true;
    error->kind = error->kind == ERROR_INCOMPLETE ? ERROR_CORRUPT : error->kind; /* the zip itself is whole */
    return error_prefix(error, "%s", file->path);
}

/* Five pickles come first; then each storage, as an element count and its data. */
static bool parse_pre_zip(struct torch_file *opened, struct cursor in, struct arena *arena,
                          struct error *error)
{
    enum { MAGIC, VERSION, SYSTEM, OBJECT, KEYS, PICKLES };
    const struct value *pickles[PICKLES];
    struct storages storages = { .file = opened->file, .arena = arena };
    uint64_t offset = in.left;
    for (size_t i = 0; i < PICKLES; i++)
        if (!(pickles[i] = pickle_parse(&in, resolve_storage, &storages, arena, error)))
            return false;
    if (!value_integer(value_get(pickles[SYSTEM], "little_endian"), 1))
        return error_set(error, ERROR_UNSUPPORTED, "was saved on a big-endian machine");

    offset -= in.left;
    for (size_t i = 0; i < value_length(pickles[KEYS]) && offset <= opened->file->size; i++) {
        struct torch_storage *storage = find_storage(&storages, value_text(value_at(pickles[KEYS], i)));
        if (!storage || storage->is_located)
            return error_set(error, ERROR_CORRUPT, "its list of storages disagrees with its tensors");
        storage->blob.offset = offset + 8;
        storage->is_located = true;
        offset += 8 + storage->blob.size;
    }
    opened->root = pickles[OBJECT];
    if (offset > opened->file->size)
        return error_set(error, ERROR_INCOMPLETE, "is cut short at %" PRIu64 " bytes", opened->file->size);
    return offset == opened->file->size ||
           error_set(error, ERROR_CORRUPT, "its size disagrees with the storages that it lists");
}

static bool open_pre_zip(struct torch_file *opened, struct arena *arena, struct error *error)
{
    /* Nothing says where the pickles end, so read more until they do. */
    const struct file *file = opened->file;
    for (uint64_t size = 1 << 16;; size *= 8) {
        CLEANUP(arena_destroy) struct arena scratch = { 0 };
        size = min_u64(size, file->size);
        struct cursor in = { file_load(file, 0, size, &scratch, error), size };
        if (!in.next)
            return false;
        if (parse_pre_zip(opened, in, arena, error))
            return true;
        if (error->kind != ERROR_INCOMPLETE || opened->root || size == file->size)
            return error_prefix(error, "%s", file->path);
    }
}

bool torch_file_open(struct torch_file *opened, struct file_set *files, const char *path, struct arena *arena,
                     struct error *error)
{
    static const uint8_t pre_zip_magic[] = { 0x8a, 0x0a, 0x6c, 0xfc, 0x9c, 0x46,
                                             0xf9, 0x20, 0x6a, 0xa8, 0x50, 0x19 };
    uint8_t start[32];
    *opened = (struct torch_file){ .file = file_open(files, path, error) };
    if (!opened->file)
        return false;
    file_prefetch_ends(opened->file);
    if (!file_check_downloaded(opened->file, error) ||
        !file_read(opened->file, 0, sizeof start, start, error))
        return false;
    if (zip_has_signature(start))
        return open_zip(opened, arena, error);
    if (memmem(start, sizeof start, pre_zip_magic, sizeof pre_zip_magic))
        return open_pre_zip(opened, arena, error);
    return error_set(error, ERROR_CORRUPT, "%s: is not a file of torch.save", path);
}

struct batch {
    struct file_set *files;
    const char **paths;
    struct torch_file opened[FILES_AT_ONCE];
    struct arena arenas[FILES_AT_ONCE];
};

static void batch_destroy(struct batch *batch)
{
    for (size_t i = 0; i < FILES_AT_ONCE; i++)
        arena_destroy(&batch->arenas[i]);
}

static bool open_in_batch(void *context, size_t index, struct error *error)
{
    struct batch *batch = context;
    return torch_file_open(&batch->opened[index], batch->files, batch->paths[index], &batch->arenas[index],
                           error);
}

bool torch_files_visit(struct file_set *files, const text_list *paths, torch_file_visitor *visit,
                       void *context, struct error *error)
{
    files_open_ahead(files, paths);
    for (size_t first = 0; first < paths->count; first += FILES_AT_ONCE) {
        CLEANUP(batch_destroy) struct batch batch = { .files = files, .paths = paths->items + first };
        size_t count = min_u64(FILES_AT_ONCE, paths->count - first);
        if (!parallel_run(count, IO_THREADS, open_in_batch, &batch, error))
            return false;
        for (size_t i = 0; i < count; i++)
            if (!visit(context, first + i, &batch.opened[i], error))
                return error_prefix(error, "%s", batch.paths[i]);
    }
    return true;
}

static const struct value *parse_item_start(const struct blob *item, struct cursor in, bool wants_storage,
                                            struct arena *arena, struct error *error)
{
    struct storages storages = { .file = item->file, .arena = arena };
    const struct value *root = NULL;
    const uint8_t *start = in.next;
    while (!root || (wants_storage && storages.keys.count)) {
        uint64_t stated_size;
        struct cursor content;
        uint64_t header_offset = (uint64_t)(in.next - start);
        const char *name = zip_take_header(&in, &stated_size, arena, error);
        if (!name)
            return NULL;
        struct torch_storage *storage = find_storage(&storages, text_after(name, "data/"));
        if (storage) {
            uint64_t offset = (uint64_t)(in.next - start);
            if (storage->blob.size > item->size - offset)
                return error_null(error, ERROR_CORRUPT, "is smaller than the tensor in it");
            storage->blob.kind = item->kind;
            storage->blob.frame = item->frame;
            storage->blob.offset = item->offset + header_offset;
            storage->blob.header_size = (uint32_t)(offset - header_offset);
            storage->is_located = true;
            break;
        }
        if (!zip_take_content(&in, stated_size, &content, error) ||
            (text_equals(name, "byteorder") && !check_byte_order(content, error)) ||
            (text_equals(name, "data.pkl") &&
             !(root = pickle_parse(&content, resolve_storage, &storages, arena, error))))
            return NULL;
    }
    return root;
}

/* Parsing takes many times a pickle's size in memory, so a small frame must not unpack to a large one. */
static uint64_t most_pickle_bytes(const struct blob *item)
{
    enum { FREE_BYTES = 4 << 20, MOST_RATIO = 32 };
    return item->frame ? min_u64(FREE_BYTES + MOST_RATIO * item->frame->size, MAX_ITEM_PICKLE_BYTES)
                       : MAX_ITEM_PICKLE_BYTES;
}

const struct value *torch_item_parse(struct blob *item, bool wants_storage, struct arena *arena,
                                     struct error *error)
{
    /* One small read nearly always holds the pickle and reaches the data. */
    size_t most = most_pickle_bytes(item);
    for (size_t wanted = FIRST_READ_BYTES;; wanted = min_u64(8 * wanted, most)) {
        CLEANUP(arena_destroy) struct arena scratch = { 0 };
        size_t size = min_u64(wanted, item->size);
        uint8_t *bytes = arena_array(&scratch, 1, size, error);
        if (!bytes || !(item->frame ? zstd_read(item->frame, 0, &size, bytes, error)
                                    : blob_read(item, 0, size, bytes, error)))
            return NULL;
        const struct value *root =
            parse_item_start(item, (struct cursor){ bytes, size }, wants_storage, arena, error);
        if (root)
            return root;
        if (error->kind == ERROR_INCOMPLETE && size == most)
            error_set(error, ERROR_UNSUPPORTED, "its pickle is larger than the limit of %zu bytes", most);
        if (error->kind != ERROR_INCOMPLETE || size < wanted) {
            error_prefix(error, "%s: the item at byte %" PRIu64, item->file->path,
                         item->frame ? item->frame->offset : item->offset);
            return NULL;
        }
    }
}
