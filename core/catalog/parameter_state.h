/* What an optimizer keeps for one parameter. */
#pragma once

#include "catalog/catalog.h"

struct moment {
    const char *name;           /* such as exp_avg */
    const struct array *values; /* in the parameter's shape */
};

struct parameter_state {
    VECTOR(struct moment) moments;
    int64_t step;                    /* or NO_STEP */
    const struct array *step_tensor; /* one number, where reading it has been put off; or NULL */
};

/* For state that costs more to find than the weights do. `read` attaches it to `as_read`, a copy of the
 * catalog that no transform has changed. */
struct late_state {
    bool (*read)(const struct late_state *late, struct error *error);
    const struct catalog *as_read;
};

/* Call before looking at `state_lost` or a tensor's state, unless the catalog was read for verify. */
bool catalog_read_state(struct catalog *catalog, struct error *error);

/* Gives the tensor a state if it has none. */
struct parameter_state *tensor_state(struct tensor *tensor, struct arena *arena, struct error *error);
/* Fails if `values` is NULL, or is not one floating-point number for each of the parameter's. */
bool tensor_add_moment(struct tensor *tensor, const char *name, const struct array *values,
                       struct arena *arena, struct error *error);
const struct array *tensor_moment(const struct tensor *tensor, const char *name);
