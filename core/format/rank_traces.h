/* What can be told from the ranks' files as wholes, where their contents name neither rank nor step. */
#pragma once

#include "format/format.h"

struct rank_trace {
    const struct file *file;
    uint64_t fingerprint; /* of weights in it that no other rank should have, by array_fingerprint; or 0 */
};

typedef VECTOR(struct rank_trace) rank_trace_list;

/* Fails if one file is a copy of another. */
bool rank_traces_check_copies(const rank_trace_list *traces, struct error *error);
/* Adds a note if some files were written long after the others. It proves nothing, since copying may do that.
 */
bool rank_traces_note_times(const rank_trace_list *traces, struct catalog *catalog, struct error *error);
