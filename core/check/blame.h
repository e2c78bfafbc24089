/* Which tensors a bad checksum touches. */
#pragma once

#include "catalog/array.h"
#include "check/findings.h"
#include "check/member.h"

struct array_name {
    const char *tensor, *moment; /* the second may be NULL */
};

struct suspect {
    struct array_name name;
    const struct array *values;
};

typedef VECTOR(struct suspect) suspect_list;

/* Adds a finding for each of the members, which are damaged and sorted. */
bool blame_members(const member_list *members, const suspect_list *suspects, unsigned threads,
                   struct findings *findings, struct error *error);
