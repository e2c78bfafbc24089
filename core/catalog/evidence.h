/* What the files say more than once, or vouch for. Serving needs none of it, so readers record it only for
 * verify. */
#pragma once

#include "catalog/array.h"

struct replica {
    const char *name;
    const struct array *original, *copy;
    bool may_be_buffer; /* which each rank may update by itself */
};

struct evidence {
    VECTOR(struct replica) replicas;
    VECTOR(struct blob) items;   /* the archives that lie inside DCP's data files */
    enum error_kind state_error; /* behind the catalog's `state_lost` */
    bool has_quantized_copies;   /* so the masters need not round to the working copies */
};
