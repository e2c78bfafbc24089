/* A format target's input: a case, the options to open it with, and a few edits of it. */
#pragma once

#include "specimen.h"

enum { MOST_EDITS = 12 };

enum edit_kind {
    EDIT_TOKEN,
    EDIT_TOKEN_IN_EACH_RANK, /* also where another part has the same token at the same index */
    EDIT_TOKEN_EVERYWHERE,   /* every equal token of the case, so that sizes and names stay in agreement */
    EDIT_OVERWRITE,          /* the finished file's bytes */
    EDIT_TRUNCATE,
    EDIT_COPY, /* gives the file the content of the one that `position` picks */
    EDIT_KINDS
};

/* Each index is taken modulo the number of choices. */
struct edit {
    uint8_t kind, size;
    uint16_t file;
    uint32_t part, position;
    uint8_t bytes[116];
};

struct plan {
    char case_name[56];
    uint8_t options[8];
    struct edit edits[MOST_EDITS];
};

/* Returns the number of edits. Any bytes are a plan, though they may name no case. */
size_t plan_read(struct plan *plan, struct cursor input);
size_t plan_size(size_t edits);

/* Writes the case as edited below the scratch folder, in place of what the last call wrote for it. */
void plan_apply(const struct edit *edits, size_t count, struct specimen *specimen);
/* Changes the options or the edits, and returns the new number of those. `donor` lends names and values. */
size_t plan_mutate(struct plan *plan, size_t count, struct specimen *specimen, struct specimen *donor);
