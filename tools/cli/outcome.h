/* What verify and diff do with the library's report. */
#pragma once

#include "cli.h"

#include <cJSON.h>

/* Every text in `report` is safe to show on a terminal. */
typedef void outcome_printer(const cJSON *report, const struct invocation *invocation);

/* Prints `json` as it is or through `print`, and frees it; if it is NULL, prints `error`. The exit status is
 * 0 only if the report's `verdict` is true. */
int print_outcome(char *json, const struct ckptfs_error *error, const struct invocation *invocation,
                  const char *verdict, outcome_printer *print);

static inline const cJSON *item_of(const cJSON *object, const char *key)
{
    return cJSON_GetObjectItemCaseSensitive(object, key);
}

/* NULL if there is none. */
static inline const char *text_of(const cJSON *object, const char *key)
{
    return cJSON_GetStringValue(item_of(object, key));
}

/* NaN if there is none. */
static inline double number_of(const cJSON *object, const char *key)
{
    return cJSON_GetNumberValue(item_of(object, key));
}
