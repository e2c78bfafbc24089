#include "view/pickle_writer.h"

#include "container/json.h"

#include <stdio.h>
#include <string.h>

enum { MAX_VALUE_DEPTH = 16, MAX_VALUE_BYTES = 16 << 20 };

#define PROTOCOL_2 "\x80\x02"
#define STOP "."
#define MARK "("
#define NONE "N"
#define TRUE "\x88"
#define FALSE "\x89"
#define INT8 "K"
#define INT32 "J"
#define INT64 "\x8a\x08"
#define DOUBLE "G"
#define TEXT "X"
#define GLOBAL "c"
#define MEMO_PUT "q"
#define MEMO_GET "h"
#define EMPTY_LIST "]"
#define EMPTY_DICT "}"
#define NEW_INSTANCE ")\x81"
#define TUPLE "t"
#define APPEND_ITEMS "e"
#define SET_ITEMS "u"
#define CALL "R"
#define BUILD "b"
#define PERSISTENT_ID "Q"

static const struct {
    const char *begin, *end;
} brackets[] = {
    [PICKLE_TUPLE] = { MARK, TUPLE },
    [PICKLE_LIST] = { EMPTY_LIST MARK, APPEND_ITEMS },
    [PICKLE_DICT] = { EMPTY_DICT MARK, SET_ITEMS },
    [PICKLE_PERSISTENT_ID] = { MARK, TUPLE PERSISTENT_ID },
    [PICKLE_ARGUMENTS] = { MARK, TUPLE CALL },
    [PICKLE_FIELDS] = { NEW_INSTANCE EMPTY_DICT MARK, SET_ITEMS BUILD },
    [PICKLE_STATE] = { NEW_INSTANCE MARK, TUPLE BUILD },
};

struct pickle_writer pickle_start(struct arena *arena, struct error *error)
{
    struct pickle_writer pickle = { .out = { .arena = arena, .error = error } };
    splice_text(&pickle.out, PROTOCOL_2);
    return pickle;
}

void pickle_stop(struct pickle_writer *pickle)
{
    splice_text(&pickle->out, STOP);
}

void pickle_free(struct pickle_writer *pickle)
{
    splice_free(&pickle->out);
}

void pickle_begin(struct pickle_writer *pickle, enum pickle_bracket bracket)
{
    splice_text(&pickle->out, brackets[bracket].begin);
}

void pickle_end(struct pickle_writer *pickle, enum pickle_bracket bracket)
{
    splice_text(&pickle->out, brackets[bracket].end);
}

static void write_operation(struct pickle_writer *pickle, const char *code, uint64_t argument, size_t width)
{
    splice_text(&pickle->out, code);
    splice_integer(&pickle->out, argument, width);
}

void pickle_none(struct pickle_writer *pickle)
{
    splice_text(&pickle->out, NONE);
}

void pickle_bool(struct pickle_writer *pickle, bool value)
{
    splice_text(&pickle->out, value ? TRUE : FALSE);
}

void pickle_integer(struct pickle_writer *pickle, int64_t value)
{
    bool is_small = value >= 0 && value <= UINT8_MAX;
    write_operation(pickle, is_small ? INT8 : INT64, (uint64_t)value, is_small ? 1 : sizeof value);
}

void pickle_lazy_integer(struct pickle_writer *pickle, const struct array *bytes)
{
    splice_text(&pickle->out, INT32);
    splice_array(&pickle->out, bytes);
}

static void write_real(struct pickle_writer *pickle, double value)
{
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    write_operation(pickle, DOUBLE, __builtin_bswap64(bits), sizeof bits);
}

void pickle_text(struct pickle_writer *pickle, const char *text)
{
    write_operation(pickle, TEXT, strlen(text), sizeof(uint32_t));
    splice_text(&pickle->out, text);
}

void pickle_global(struct pickle_writer *pickle, const char *module, const char *name)
{
    for (size_t slot = 0; slot < pickle->global_count; slot++)
        if (pickle->globals[slot] == name) {
            write_operation(pickle, MEMO_GET, slot, 1);
            return;
        }
    const char *pieces[] = { GLOBAL, module, "\n", name, "\n" };
    for (size_t i = 0; i < COUNT_OF(pieces); i++)
        splice_text(&pickle->out, pieces[i]);
    if (pickle->global_count < PICKLE_MEMO_SLOTS) {
        write_operation(pickle, MEMO_PUT, pickle->global_count, 1);
        pickle->globals[pickle->global_count++] = name;
    }
}

void pickle_shape(struct pickle_writer *pickle, const struct shape *shape)
{
    pickle_begin(pickle, PICKLE_TUPLE);
    for (unsigned d = 0; d < shape->rank; d++)
        pickle_integer(pickle, (int64_t)shape->dims[d]);
    pickle_end(pickle, PICKLE_TUPLE);
}

void pickle_integer_item(struct pickle_writer *pickle, const char *key, int64_t value)
{
    pickle_text(pickle, key);
    pickle_integer(pickle, value);
}

/* The newer types have no class of storage, and are counted in bytes. */
static void write_storage(struct pickle_writer *pickle, const struct array *values, const char *class_name)
{
    char key[24];
    snprintf(key, sizeof key, "%zu", pickle->storages.count);
    pickle_begin(pickle, PICKLE_PERSISTENT_ID);
    pickle_text(pickle, "storage");
    pickle_global(pickle, class_name ? "torch" : "torch.storage", class_name ? class_name : "UntypedStorage");
    pickle_text(pickle, key);
    pickle_text(pickle, "cpu");
    pickle_integer(pickle, (int64_t)(class_name ? values->count : array_bytes(values)));
    pickle_end(pickle, PICKLE_PERSISTENT_ID);
    pickle->out.has_failed |= !vector_push(pickle->out.arena, &pickle->storages, values, pickle->out.error);
}

void pickle_tensor(struct pickle_writer *pickle, const struct array *values)
{
    const char *class_name = dtype_name(values->dtype, SPELLING_STORAGE);
    struct shape strides = shape_strides(&values->shape);
    pickle_global(pickle, "torch._utils", class_name ? "_rebuild_tensor_v2" : "_rebuild_tensor_v3");
    pickle_begin(pickle, PICKLE_ARGUMENTS);
    write_storage(pickle, values, class_name);
    pickle_integer(pickle, 0); /* the offset */
    pickle_shape(pickle, &values->shape);
    pickle_shape(pickle, &strides);
    pickle_bool(pickle, false);                          /* requires_grad */
    pickle_global(pickle, "collections", "OrderedDict"); /* the hooks */
    pickle_begin(pickle, PICKLE_ARGUMENTS);
    pickle_end(pickle, PICKLE_ARGUMENTS);
    if (!class_name)
        pickle_global(pickle, "torch", dtype_name(values->dtype, SPELLING_TORCH));
    pickle_end(pickle, PICKLE_ARGUMENTS);
}

void pickle_json(struct pickle_writer *pickle, const cJSON *json)
{
    const cJSON *item;
    if (cJSON_IsArray(json)) {
        pickle_begin(pickle, PICKLE_TUPLE);
        cJSON_ArrayForEach (item, json)
            pickle_json(pickle, item);
        pickle_end(pickle, PICKLE_TUPLE);
    } else if (cJSON_IsBool(json)) {
        pickle_bool(pickle, cJSON_IsTrue(json));
    } else if (cJSON_IsString(json)) {
        pickle_text(pickle, json->valuestring);
    } else if (!cJSON_IsRaw(json)) {
        pickle_none(pickle);
    } else if (json->valuestring[strspn(json->valuestring, "-0123456789")]) {
        write_real(pickle, json_real(json, 0));
    } else {
        pickle_integer(pickle, json_integer(json, 0));
    }
}

static void write_value(struct pickle_writer *pickle, const struct value *value, unsigned depth);

static void write_items(struct pickle_writer *pickle, const struct value *container, unsigned depth)
{
    enum pickle_bracket bracket = container->kind == VALUE_LIST ? PICKLE_LIST : PICKLE_DICT;
    pickle_begin(pickle, bracket);
    for (size_t i = 0; i < container->count && !pickle->out.has_failed; i++)
        write_value(pickle, container->items[i], depth + 1);
    pickle_end(pickle, bracket);
}

static void write_value(struct pickle_writer *pickle, const struct value *value, unsigned depth)
{
    bool is_container = value->kind == VALUE_LIST || value->kind == VALUE_DICT;
    bool is_plain = is_container || value->kind <= VALUE_TEXT;
    if (!is_plain || depth > MAX_VALUE_DEPTH || pickle->out.size > MAX_VALUE_BYTES)
        pickle->out.has_failed = !error_set(pickle->out.error, ERROR_UNSUPPORTED,
                                            "holds more than a few numbers, texts, lists and dicts");
    else if (is_container)
        write_items(pickle, value, depth);
    else if (value->kind == VALUE_BOOL)
        pickle_bool(pickle, value->integer != 0);
    else if (value->kind == VALUE_INTEGER)
        pickle_integer(pickle, value->integer);
    else if (value->kind == VALUE_REAL)
        write_real(pickle, value->real);
    else if (value->kind == VALUE_TEXT)
        pickle_text(pickle, value->text);
    else
        pickle_none(pickle);
}

void pickle_value(struct pickle_writer *pickle, const struct value *value)
{
    write_value(pickle, value, 0);
}
