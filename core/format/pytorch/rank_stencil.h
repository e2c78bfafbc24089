/* The ranks' files of DTensors are one pickle but for a few numbers. So once one is parsed, the others are
 * only laid over it, which takes a twentieth of the time. A file that differs in anything else does not fit.
 */
#pragma once

#include "container/zip.h"

struct stencil {
    struct cursor pickle;
    VECTOR(struct hole) holes;
    zip_member_list members;
    struct shape coordinates; /* that every mesh in it has */
};

/* A file that fits. */
struct imprint {
    const struct file *file;
    zip_member_list members; /* of the stencil's names and sizes, in its order */
    struct shape coordinates;
    int64_t rank; /* -1 where the pickle does not say */
};

/* Each fails for a file that is unfit, and leaves it to the parser to say whether it is damaged. */
bool stencil_cut(struct stencil *stencil, const struct file *file, struct arena *arena, struct error *error);
bool stencil_match(const struct stencil *stencil, const struct file *file, struct imprint *imprint,
                   struct arena *arena, struct error *error);
/* The index of the member that a storage of the stencil's own file is, or the count of members. */
size_t stencil_find_member(const struct stencil *stencil, const struct blob *storage);
