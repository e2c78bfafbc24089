/* The local Hugging Face cache. Nothing is ever downloaded. */
#pragma once

#include "base/arena.h"

/* The folder of the main revision of a model such as "org/name", or NULL if the cache has none. */
const char *hub_cache_find(const char *name, struct arena *arena);
