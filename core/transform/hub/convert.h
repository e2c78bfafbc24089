/* From a live model's names and packing to those that save_pretrained writes. */
#pragma once

#include "transform/hub/identity.h"

/* The catalog's names must have no wrapper. `base` may be NULL. */
bool convert_to_saved(struct catalog *catalog, const struct identity *identity, const struct catalog *base,
                      struct matcher *matcher);
