/* Reads an optimizer's state. The weights never depend on it, so a reader passes any failure here through
 * optimizer_state_excuse, and goes on. */
#pragma once

#include "container/value.h"
#include "format/format.h"

/* If `is_read` is false, keeps the loader's error as the reason why there is no state. */
bool optimizer_state_excuse(struct loader *loader, bool is_read);

/* Makes the array for a tensor in a saved state, as format_plain_tensor does for a file of torch.save. */
typedef const struct array *state_tensor_reader(void *context, const struct value *value);
/* Adds one entry of a parameter's state: a moment, the step, or a setting, which is passed over. */
bool optimizer_state_add(struct loader *loader, struct tensor *tensor, const char *key,
                         const struct value *value, state_tensor_reader *read, void *context);
/* Reads the `state` of a torch optimizer's state_dict that is keyed by name. */
bool optimizer_state_read_named(struct loader *loader, const struct value *optimizer,
                                state_tensor_reader *read, void *context);

/* The item of a dict whose keys are integers. */
const struct value *optimizer_state_by_id(const struct value *state, int64_t id);
