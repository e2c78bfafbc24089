/* The files that ranks saved under one name with their number in it. */
#pragma once

#include "format/format.h"

struct rank_family {
    const struct folder *folder;
    const char *name;     /* of any one file */
    size_t start, digits; /* of the rank's number in it */
    text_list paths;      /* by rank */
};

/* A pattern of text_match for the names that differ from `name` only in numbers. */
const char *rank_family_pattern(const char *name, struct arena *arena, struct error *error);

/* Fails if there is a gap. `ranks` is 0 where the names do not state it. */
bool rank_family_list(struct rank_family *family, struct loader *loader, const struct folder *folder,
                      const char *name, uint64_t ranks, struct arena *arena);
bool rank_family_missing(const struct rank_family *family, struct loader *loader, uint64_t rank,
                         uint64_t ranks);
