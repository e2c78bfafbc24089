/* From an array's elements back to the bytes in source files that hold them, for messages. */
#pragma once

#include "catalog/array.h"

typedef void origin_visitor(void *context, const struct blob_place *place, uint64_t size);

/* Visits each stored run behind `count` elements from `first`. Passes over what is computed from several
 * sources, and what cannot be located. */
void array_visit_origins(const struct array *array, uint64_t first, uint64_t count, origin_visitor *visit,
                         void *context);
/* The file that holds one element, or NULL. Reads nothing, unless to resolve a deferred array. */
const struct file *array_origin_file(const struct array *array, uint64_t index);
const char *array_origin_path(const struct array *array, uint64_t index);
