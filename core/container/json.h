/* JSON as Python writes it, over cJSON. Numbers keep their spelling, since transformers tells 1.0 from 1,
 * and NaN and Infinity are numbers. So a parsed number is a raw node: read it with the functions here. */
#pragma once

#include "base/shape.h"
#include "io/file.h"

#include <cJSON.h>

/* A file may have JSON_FREE_VALUES however small it is. */
enum { JSON_MAX_NESTING = 100, JSON_FREE_VALUES = 1 << 20 };

/* The caller owns the result. */
cJSON *json_parse(const char *text, size_t size, struct error *error);
cJSON *json_load(struct file_set *files, const char *path, struct error *error);
/* NULL gives NULL. */
cJSON *json_copy(const cJSON *json, struct error *error);
/* For CLEANUP. */
void json_free(cJSON **json);

/* These take NULL, or a node of the wrong kind, and then find nothing. */
cJSON *json_get(const cJSON *object, const char *key);
const char *json_text(const cJSON *object, const char *key);
int64_t json_integer(const cJSON *number, int64_t otherwise);
double json_real(const cJSON *number, double otherwise);
/* Gives `otherwise` unless it is a positive integer of 31 bits. */
uint64_t json_size(const cJSON *number, uint64_t otherwise);
/* Python's truth. */
bool json_is_on(const cJSON *value);

/* Adds or replaces, and takes `item`, which may be NULL after a failed allocation. */
bool json_set(cJSON *object, const char *key, cJSON *item, struct error *error);
/* The same for a key that is known to be new, in constant time. */
bool json_add(cJSON *object, const char *key, cJSON *item, struct error *error);
bool json_append(cJSON *array, cJSON *item, struct error *error);
cJSON *json_create_integer(int64_t integer);
cJSON *json_create_real(double real);
/* Null for NULL. Bytes that are not UTF-8, as a path may have, become `?`. */
cJSON *json_create_text(const char *text);
cJSON *json_create_shape(const struct shape *shape);

/* Indented and ending in a newline, or else as compact as can be. */
const char *json_print(const cJSON *json, bool is_indented, struct arena *arena, struct error *error);
