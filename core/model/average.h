/* --average: the mean of several checkpoints of a run. The last of them gives all but the weights. */
#pragma once

#include "model/model.h"

/* Reads the last checkpoint into `model`, and the others, whole, into its `earlier`. */
bool average_read(struct model *model, const char *source, struct error *error);
/* Replaces the weights of a model that is whole. */
bool average_apply(struct model *model, struct error *error);
