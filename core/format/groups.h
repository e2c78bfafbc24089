/* An optimizer's parameter groups. */
#pragma once

#include "container/value.h"
#include "format/format.h"

/* Appends a group to the catalog, with the settings in `group`, which may be NULL. */
bool groups_add(struct catalog *catalog, const struct value *group, struct error *error);

/* Records the groups of a torch optimizer's state_dict that lists its parameters by name. Where it does
 * not, or names what the model lacks, the catalog is left without groups. */
bool groups_read_named(struct loader *loader, const struct value *optimizer);

/* The tensor that an optimizer means by `name`, or NULL. */
struct tensor *groups_find_parameter(const struct catalog *catalog, const char *name, struct arena *scratch);

/* A list of groups; DCP saves one as a dict whose keys are the positions. */
size_t groups_count(const struct value *optimizer);
const struct value *groups_at(const struct value *optimizer, size_t index);
