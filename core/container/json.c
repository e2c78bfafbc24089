#include "container/json.h"

#include "base/text.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_JSON_BYTES = 256 << 20 };
/* A parsed value takes 100 bytes. Real files, a safetensors header the densest, spend 7 or more on each. */
enum { LEAST_BYTES_PER_VALUE = 6 };
/* Printing indents each value, so a deep one counts as several. */
enum { LEVELS_PER_VALUE = 8 };

/* Never part of UTF-8, so no string in a file can pose as a number. */
#define NUMBER_MARK '\xff'

static size_t number_size(const char *text)
{
    static const char digits[] = "0123456789";
    const char *end = text + (*text == '-'), *rest;
    if (!isalnum((unsigned char)*end))
        return 0;
    if ((rest = text_after(end, "Infinity")) || (rest = text_after(text, "NaN")))
        return (size_t)(rest - text);
    if (!strspn(end, digits))
        return 0;
    end += strspn(end, digits);
    if (*end == '.' && strspn(end + 1, digits))
        end += 1 + strspn(end + 1, digits);
    if (*end == 'e' || *end == 'E') {
        rest = end + 1 + (end[1] == '+' || end[1] == '-');
        end = strspn(rest, digits) ? rest + strspn(rest, digits) : end;
    }
    return (size_t)(end - text);
}

static size_t string_size(const char *text)
{
    const char *end = text + 1;
    while (*(end += strcspn(end, "\"\\")) == '\\')
        end += end[1] ? 2 : 1;
    return (size_t)(end - text) + (*end == '"');
}

/* Gives an upper bound on the number of values, and refuses what would be costly to parse or to print. */
static bool measure(const char *text, size_t size, size_t *values, struct error *error)
{
    size_t most = JSON_FREE_VALUES + size / LEAST_BYTES_PER_VALUE;
    *values = 1;
    for (int depth = 0; *text; text += *text == '"' ? string_size(text) : 1) {
        bool opens = *text == '[' || *text == '{';
        depth += opens - (depth && (*text == ']' || *text == '}'));
        if (depth > JSON_MAX_NESTING)
            return error_set(error, ERROR_UNSUPPORTED, "nests deeper than the limit of %d", JSON_MAX_NESTING);
        if ((*values += opens || *text == ',' ? 1 + (size_t)depth / LEVELS_PER_VALUE : 0) > most)
            return error_set(error, ERROR_UNSUPPORTED, "has more than the limit of %zu values for its size",
                             most);
    }
    return true;
}

static bool has_escaped_nul(const char *string, size_t size)
{
    for (const char *at = string, *end = string + size;
         at < end && (at = memchr(at, '\\', (size_t)(end - at))); at += 2)
        if (text_after(at, "\\u0000"))
            return true;
    return false;
}

enum { QUOTING_BYTES = 3 };

/* Turns each number into a marked string. cJSON would silently cut a string short at an escaped NUL. */
static bool quote_numbers(const char *text, size_t values, char *out, struct error *error)
{
    for (size_t size; *text; text += size) {
        size_t digits = number_size(text);
        size = digits ? digits : *text == '"' ? string_size(text) : 1;
        if (*text == '"' && has_escaped_nul(text, size))
            return error_set(error, ERROR_CORRUPT, "has a NUL character in a string");
        if (digits && !values--)
            return error_set(error, ERROR_CORRUPT, "is not valid JSON: a comma is missing");
        if (digits)
            out = mempcpy(out, (char[]){ '"', NUMBER_MARK }, 2);
        out = mempcpy(out, text, size);
        if (digits)
            *out++ = '"';
    }
    return true;
}

static bool unquote_numbers(cJSON *node)
{
    for (; node; node = node->next) {
        if (cJSON_IsString(node) && node->valuestring[0] == NUMBER_MARK) {
            memmove(node->valuestring, node->valuestring + 1, strlen(node->valuestring));
            node->type = cJSON_Raw;
        }
        if ((node->string && node->string[0] == NUMBER_MARK) || !unquote_numbers(node->child))
            return false;
    }
    return true;
}

static bool is_overridden(const cJSON *child, const struct map *last)
{
    if (last->count)
        return map_get(last, child->string) != child;
    for (const cJSON *later = child->next; later; later = later->next)
        if (text_equals(later->string, child->string))
            return true;
    return false;
}

/* Python takes the last value of a repeated key, and cJSON would find the first. */
static bool drop_overridden_keys(cJSON *node, struct error *error)
{
    enum { MOST_KEYS_WITHOUT_MAP = 16 };
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct map last = { 0 };
    cJSON *child, *next;
    bool needs_map = cJSON_IsObject(node) && cJSON_GetArraySize(node) > MOST_KEYS_WITHOUT_MAP;
    cJSON_ArrayForEach (child, node)
        if ((needs_map && !map_put(&last, &scratch, child->string, child, error)) ||
            (child->child && !drop_overridden_keys(child, error)))
            return false;
    CLEANUP(json_free) cJSON *dropped = NULL; /* kept until the end, since the map borrows their keys */
    for (child = node->child; child; child = next) {
        next = child->next;
        if (child->string && is_overridden(child, &last)) {
            cJSON_DetachItemViaPointer(node, child)->next = dropped;
            dropped = child;
        }
    }
    return true;
}

static bool explain_failure(const char *text, const char *end, struct error *error)
{
    unsigned line = 1;
    for (const char *at = text; end && at < end; at++)
        line += *at == '\n';
    return error_set(error, ERROR_CORRUPT, "is not valid JSON, near line %u", line);
}

cJSON *json_parse(const char *text, size_t size, struct error *error)
{
    if (memchr(text, '\0', size) || !text_is_utf8(text, size))
        return error_null(error, ERROR_CORRUPT, "is not JSON in UTF-8");
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    const char *terminated = arena_string(&scratch, text, size, error), *end = NULL;
    size_t values;
    char *quoted;
    if (!terminated || !measure(terminated, size, &values, error) ||
        !(quoted = arena_array(&scratch, size + QUOTING_BYTES * values + 1, 1, error)) ||
        !quote_numbers(terminated, values, quoted, error))
        return NULL;
    errno = 0; /* cJSON does not say why it fails */
    cJSON *json = cJSON_ParseWithOpts(quoted, &end, true);
    bool is_good = !json && errno == ENOMEM        ? error_no_memory(error)
                   : json && unquote_numbers(json) ? drop_overridden_keys(json, error)
                                                   : explain_failure(quoted, end, error);
    if (!is_good)
        json_free(&json);
    return json;
}

cJSON *json_load(struct file_set *files, const char *path, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    const struct file *file = file_open(files, path, error);
    if (!file || !file_check_downloaded(file, error))
        return NULL;
    if (file->size > MAX_JSON_BYTES)
        return error_null(error, ERROR_UNSUPPORTED, "%s: is larger than the limit of 256 MiB for JSON", path);
    const char *text = file_load(file, 0, file->size, &scratch, error);
    cJSON *json = text ? json_parse(text, file->size, error) : NULL;
    if (text && !json)
        error_prefix(error, "%s", path);
    return json;
}

cJSON *json_copy(const cJSON *json, struct error *error)
{
    cJSON *copy = cJSON_Duplicate(json, true);
    return copy || !json ? copy : error_null_no_memory(error);
}

void json_free(cJSON **json)
{
    cJSON_Delete(*json);
    *json = NULL;
}

cJSON *json_get(const cJSON *object, const char *key)
{
    return cJSON_IsObject(object) ? cJSON_GetObjectItemCaseSensitive(object, key) : NULL;
}

const char *json_text(const cJSON *object, const char *key)
{
    return cJSON_GetStringValue(json_get(object, key));
}

int64_t json_integer(const cJSON *number, int64_t otherwise)
{
    if (!cJSON_IsRaw(number))
        return otherwise;
    char *end;
    errno = 0;
    int64_t integer = strtoll(number->valuestring, &end, 10);
    return errno || end == number->valuestring || (*end && !text_equals(end, ".0")) ? otherwise : integer;
}

double json_real(const cJSON *number, double otherwise)
{
    return cJSON_IsRaw(number) ? text_to_real(number->valuestring, NULL) : otherwise;
}

uint64_t json_size(const cJSON *number, uint64_t otherwise)
{
    int64_t size = json_integer(number, 0);
    return size > 0 && size <= INT32_MAX ? (uint64_t)size : otherwise;
}

bool json_is_on(const cJSON *value)
{
    const char *text = cJSON_GetStringValue(value);
    return value && (cJSON_IsTrue(value) || value->child || json_real(value, 0) != 0 || (text && *text));
}

static bool not_added(cJSON *item, struct error *error)
{
    cJSON_Delete(item);
    return error_no_memory(error);
}

bool json_set(cJSON *object, const char *key, cJSON *item, struct error *error)
{
    cJSON *old = json_get(object, key);
    if (!old || !item)
        return json_add(object, key, item, error);
    /* cJSON's own replacing loses the key, and says nothing, if it cannot copy it. */
    char *its_key = item->string;
    item->string = old->string;
    old->string = its_key;
    return cJSON_ReplaceItemViaPointer(object, old, item);
}

bool json_add(cJSON *object, const char *key, cJSON *item, struct error *error)
{
    return cJSON_AddItemToObject(object, key, item) || not_added(item, error);
}

bool json_append(cJSON *array, cJSON *item, struct error *error)
{
    return cJSON_AddItemToArray(array, item) || not_added(item, error);
}

/* For a caller that only compares what it made, and so would not notice. */
static cJSON *noting_fault(cJSON *created)
{
    struct error fault;
    if (!created)
        error_record_no_memory(&fault);
    return created;
}

cJSON *json_create_integer(int64_t integer)
{
    char text[24];
    snprintf(text, sizeof text, "%" PRId64, integer);
    return noting_fault(cJSON_CreateRaw(text));
}

cJSON *json_create_real(double real)
{
    if (!isfinite(real))
        return noting_fault(cJSON_CreateNull());
    char text[32];
    int size = 0;
    for (int digits = 15; digits <= 17 && (!size || text_to_real(text, NULL) != real); digits++)
        size = text_from_real(text, sizeof text, digits, real);
    if (!strpbrk(text, ".e"))
        snprintf(text + size, sizeof text - (size_t)size, ".0");
    return noting_fault(cJSON_CreateRaw(text));
}

cJSON *json_create_text(const char *text)
{
    cJSON *json = noting_fault(text ? cJSON_CreateString(text) : cJSON_CreateNull());
    if (json && text && !text_is_utf8(text, strlen(text)))
        text_make_printable(json->valuestring);
    return json;
}

cJSON *json_create_shape(const struct shape *shape)
{
    struct error ignored;
    cJSON *list = cJSON_CreateArray();
    for (unsigned d = 0; list && d < shape->rank; d++)
        if (!json_append(list, json_create_integer((int64_t)shape->dims[d]), &ignored))
            json_free(&list);
    return list;
}

const char *json_print(const cJSON *json, bool is_indented, struct arena *arena, struct error *error)
{
    char *text = is_indented ? cJSON_Print(json) : cJSON_PrintUnformatted(json);
    if (!text)
        return error_null_no_memory(error);
    size_t size = strlen(text);
    char *copy = arena_string(arena, text, size + 1, error);
    if (copy && is_indented)
        copy[size] = '\n';
    cJSON_free(text);
    return copy;
}
