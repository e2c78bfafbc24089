/* Records evidence in the loader's catalog. Each does nothing unless the loader keeps evidence. */
#pragma once

#include "catalog/tiling.h"
#include "format/format.h"

/* Copies the name. Fails if `copy` is NULL, so that an array's constructor can stand for it. */
bool replicas_add(struct loader *loader, struct replica replica);
/* Records each box that repeats an earlier one's place. */
bool replicas_add_boxes(struct loader *loader, const char *name, const box_list *boxes, bool may_be_buffer);
