/* From an array's element back to the source file that holds it. */
#pragma once

#include "catalog/array.h"

/* The file that holds one element, or NULL. Reads nothing, unless to resolve a deferred array. */
const struct file *array_origin_file(const struct array *array, uint64_t index);
const char *array_origin_path(const struct array *array, uint64_t index);
