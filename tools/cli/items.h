/* Reading the JSON that the library gives. */
#pragma once

#include <cJSON.h>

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
