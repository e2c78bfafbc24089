#include "container/yaml_file.h"

#include "base/text.h"

#include <stdlib.h>
#include <string.h>
#include <yaml.h>

enum { MAX_YAML_BYTES = 16 << 20, TEXT_BYTES_PER_VALUE = 64 };

struct anchor {
    cJSON *node;
    size_t values;
};

struct reader {
    yaml_parser_t parser;
    yaml_event_t event;
    struct arena scratch;
    struct map anchors;
    size_t values; /* so far, with each alias counted as a copy, which it may become */
    struct error *error;
};

static void reader_destroy(struct reader *reader)
{
    yaml_event_delete(&reader->event);
    yaml_parser_delete(&reader->parser);
    arena_destroy(&reader->scratch);
}

static bool advance(struct reader *reader)
{
    yaml_event_delete(&reader->event);
    if (yaml_parser_parse(&reader->parser, &reader->event))
        return true;
    if (!reader->parser.problem)
        return error_no_memory(reader->error);
    return error_set(reader->error, ERROR_CORRUPT, "is not YAML: line %zu: %s",
                     reader->parser.problem_mark.line + 1, reader->parser.problem);
}

static bool count_values(struct reader *reader, size_t values)
{
    return (reader->values += values) <= JSON_FREE_VALUES ||
           error_set(reader->error, ERROR_UNSUPPORTED,
                     "has more than the limit of %d values, with its aliases", JSON_FREE_VALUES);
}

static cJSON *create_scalar(const yaml_event_t *event)
{
    const char *text = (const char *)event->data.scalar.value;
    char *end;
    if (event->data.scalar.style != YAML_PLAIN_SCALAR_STYLE)
        return cJSON_CreateString(text);
    if (!*text || text_equals(text, "null") || text_equals(text, "~"))
        return cJSON_CreateNull();
    if (text_equals(text, "true") || text_equals(text, "false"))
        return cJSON_CreateBool(*text == 't');
    text_to_real(text, &end);
    return !*end && strchr("-0123456789", *text) ? cJSON_CreateRaw(text) : cJSON_CreateString(text);
}

static const char *keep_text(struct reader *reader, const yaml_char_t *text)
{
    return arena_string(&reader->scratch, text, strlen((const char *)text), reader->error);
}

static bool read_node(struct reader *reader, cJSON *parent, const char *key, unsigned depth);

static bool read_children(struct reader *reader, cJSON *node, unsigned depth)
{
    const yaml_event_t *event = &reader->event;
    while (advance(reader)) {
        const char *key = NULL;
        if (event->type == YAML_SEQUENCE_END_EVENT || event->type == YAML_MAPPING_END_EVENT)
            return true;
        if (cJSON_IsObject(node) && event->type != YAML_SCALAR_EVENT)
            return error_set(reader->error, ERROR_UNSUPPORTED, "has a key that is not text");
        if (cJSON_IsObject(node) &&
            (!(key = keep_text(reader, event->data.scalar.value)) || !advance(reader)))
            return false;
        if (!read_node(reader, node, key, depth + 1))
            return false;
    }
    return false;
}

static bool add_alias(struct reader *reader, cJSON *parent, const char *key)
{
    const struct anchor *anchor = map_get(&reader->anchors, (const char *)reader->event.data.alias.anchor);
    if (!anchor)
        return error_set(reader->error, ERROR_CORRUPT, "has an alias with no finished anchor before it");
    return count_values(reader, anchor->values) &&
           ((key ? cJSON_AddItemReferenceToObject(parent, key, anchor->node)
                 : cJSON_AddItemReferenceToArray(parent, anchor->node)) ||
            error_no_memory(reader->error));
}

/* Adds the node that starts at the present event. `key` is NULL in a list. */
static bool read_node(struct reader *reader, cJSON *parent, const char *key, unsigned depth)
{
    const yaml_event_t *event = &reader->event;
    const yaml_char_t *anchor;
    cJSON *node;
    size_t values_before = reader->values,
           text_bytes = event->type == YAML_SCALAR_EVENT ? event->data.scalar.length : 0;
    if (!count_values(reader, 1 + (text_bytes + (key ? strlen(key) : 0)) / TEXT_BYTES_PER_VALUE))
        return false;
    if (depth > JSON_MAX_NESTING)
        return error_set(reader->error, ERROR_UNSUPPORTED, "nests deeper than the limit of %d",
                         JSON_MAX_NESTING);
    switch (event->type) {
    case YAML_ALIAS_EVENT:
        return add_alias(reader, parent, key);
    case YAML_SCALAR_EVENT:
        node = create_scalar(event);
        anchor = event->data.scalar.anchor;
        break;
    case YAML_SEQUENCE_START_EVENT:
        node = cJSON_CreateArray();
        anchor = event->data.sequence_start.anchor;
        break;
    case YAML_MAPPING_START_EVENT:
        node = cJSON_CreateObject();
        anchor = event->data.mapping_start.anchor;
        break;
    default:
        return error_set(reader->error, ERROR_INCOMPLETE, "is empty");
    }
    if (!(key ? json_add(parent, key, node, reader->error) : json_append(parent, node, reader->error)))
        return false;
    const char *name = anchor ? keep_text(reader, anchor) : NULL;
    if ((anchor && !name) || (event->type != YAML_SCALAR_EVENT && !read_children(reader, node, depth)))
        return false;
    struct anchor finished = { node, reader->values - values_before }, *kept;
    return !name || ((kept = arena_copy(&reader->scratch, &finished, sizeof finished, reader->error)) &&
                     map_put(&reader->anchors, &reader->scratch, name, kept, reader->error));
}

static bool read_document(struct reader *reader, const struct file *file, cJSON *holder)
{
    if (file->size > MAX_YAML_BYTES)
        return error_set(reader->error, ERROR_UNSUPPORTED, "is larger than the limit of %d bytes",
                         MAX_YAML_BYTES);
    const unsigned char *text = file_load(file, 0, file->size, &reader->scratch, reader->error);
    if (!text)
        return false;
    if (!yaml_parser_initialize(&reader->parser))
        return error_no_memory(reader->error);
    yaml_parser_set_input_string(&reader->parser, text, file->size);
    do {
        if (!advance(reader))
            return false;
    } while (reader->event.type == YAML_STREAM_START_EVENT ||
             reader->event.type == YAML_DOCUMENT_START_EVENT);
    return read_node(reader, holder, NULL, 0);
}

cJSON *yaml_file_load(struct file_set *files, const char *path, struct error *error)
{
    CLEANUP(reader_destroy) struct reader reader = { .error = error };
    CLEANUP(json_free) cJSON *holder = cJSON_CreateArray();
    const struct file *file = file_open(files, path, error);
    if (file && !read_document(&reader, file, holder)) {
        error_prefix(error, "%s", path);
        return NULL;
    }
    return cJSON_DetachItemFromArray(holder, 0);
}
