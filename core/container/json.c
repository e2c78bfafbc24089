#include "container/json.h"

#include "base/text.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_JSON_BYTES = 256 << 20 };

/* Never part of UTF-8, so no string in a file can pose as a number. */
#define NUMBER_MARK '\xff'

static size_t number_size(const char *text)
{
    static const char digits[] = "0123456789";
    const char *end = text + (*text == '-'), *rest;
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

/* Turns each number into a marked string. `out` has room for four times the text. Fails at an escaped NUL,
 * where cJSON would silently cut its string short. */
static bool quote_numbers(const char *text, char *out)
{
    for (bool in_string = false; *text;) {
        size_t size = in_string ? 0 : number_size(text);
        if (size) {
            *out++ = '"';
            *out++ = NUMBER_MARK;
            out = mempcpy(out, text, size);
            *out++ = '"';
            text += size;
            continue;
        }
        if (in_string && *text == '\\' && text_after(text, "\\u0000"))
            return false;
        if (in_string && *text == '\\' && text[1])
            *out++ = *text++;
        else if (*text == '"')
            in_string = !in_string;
        *out++ = *text++;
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

/* Python takes the last value of a repeated key, and cJSON would find the first. */
static bool drop_overridden_keys(cJSON *node, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct map last = { 0 };
    cJSON *child, *next;
    cJSON_ArrayForEach (child, node)
        if ((child->string && !map_put(&last, &scratch, child->string, child, error)) ||
            !drop_overridden_keys(child, error))
            return false;
    CLEANUP(json_free) cJSON *dropped = NULL; /* kept until the end, since the map borrows their keys */
    for (child = node->child; child; child = next) {
        next = child->next;
        if (child->string && map_get(&last, child->string) != child) {
            cJSON_DetachItemViaPointer(node, child)->next = dropped;
            dropped = child;
        }
    }
    return true;
}

cJSON *json_parse(const char *text, size_t size, struct error *error)
{
    if (memchr(text, '\0', size) || !text_is_utf8(text, size))
        return error_null(error, ERROR_CORRUPT, "is not JSON in UTF-8");
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    const char *terminated = arena_string(&scratch, text, size, error), *end = NULL;
    char *quoted = arena_array(&scratch, size + 1, 4, error);
    if (!terminated || !quoted)
        return NULL;
    if (!quote_numbers(terminated, quoted))
        return error_null(error, ERROR_CORRUPT, "has a NUL character in a string");
    cJSON *json = cJSON_ParseWithOpts(quoted, &end, true);
    if (json && unquote_numbers(json)) {
        if (!drop_overridden_keys(json, error))
            json_free(&json);
        return json;
    }
    cJSON_Delete(json);
    unsigned line = 1;
    for (const char *at = quoted; end && at < end; at++)
        line += *at == '\n';
    return error_null(error, ERROR_CORRUPT, "is not valid JSON, near line %u", line);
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
    return cJSON_IsRaw(number) ? strtod(number->valuestring, NULL) : otherwise;
}

static bool not_added(cJSON *item, struct error *error)
{
    cJSON_Delete(item);
    return error_set(error, ERROR_SYSTEM, "out of memory");
}

bool json_set(cJSON *object, const char *key, cJSON *item, struct error *error)
{
    if (!json_get(object, key))
        return json_add(object, key, item, error);
    return cJSON_ReplaceItemInObjectCaseSensitive(object, key, item) || not_added(item, error);
}

bool json_add(cJSON *object, const char *key, cJSON *item, struct error *error)
{
    return cJSON_AddItemToObject(object, key, item) || not_added(item, error);
}

bool json_append(cJSON *array, cJSON *item, struct error *error)
{
    return cJSON_AddItemToArray(array, item) || not_added(item, error);
}

cJSON *json_create_integer(int64_t integer)
{
    char text[24];
    snprintf(text, sizeof text, "%" PRId64, integer);
    return cJSON_CreateRaw(text);
}

cJSON *json_create_real(double real)
{
    if (!isfinite(real))
        return cJSON_CreateNull();
    char text[32];
    int size = 0;
    for (int digits = 15; digits <= 17 && (!size || strtod(text, NULL) != real); digits++)
        size = snprintf(text, sizeof text, "%.*g", digits, real);
    if (!strpbrk(text, ".e"))
        snprintf(text + size, sizeof text - (size_t)size, ".0");
    return cJSON_CreateRaw(text);
}

cJSON *json_create_text(const char *text)
{
    cJSON *json = text ? cJSON_CreateString(text) : cJSON_CreateNull();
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
        return error_null(error, ERROR_SYSTEM, "out of memory");
    const char *copy = arena_format(arena, error, "%s%s", text, is_indented ? "\n" : "");
    cJSON_free(text);
    return copy;
}
