/* The CRCs of the members of a checkpoint's zips. Most of their bytes are seen while the tensors are read,
 * and only the rest is read here. */
#pragma once

#include "check/findings.h"
#include "check/member.h"
#include "container/zip.h"
#include "engine/engine.h"

/* Zero-initialise all but `lock`. */
struct checksums {
    struct findings *findings; /* where a member that cannot be read goes; if NULL, it is a failure */
    const _Atomic bool *is_interrupted; /* or NULL */
    pthread_mutex_t lock;
    struct arena arena;     /* this and the fields below are under lock while members are added */
    member_list members;    /* those not yet known to be good. Sort them before the first read. */
    uint64_t count, bytes;  /* of all members that have a checksum */
    uint64_t pending_bytes; /* of `members` */
};

/* The files that may be zips of torch.save, for text_match_any. */
extern const char *const checksummed_names[];

void checksums_destroy(struct checksums *checksums);

/* These add members, from any thread. The first copies the name, and takes the runs over. */
bool checksums_add(struct checksums *checksums, struct member member, struct error *error);
/* Of a whole file or one of DCP's items: those that `is_wanted`, or all if that is NULL. A filter that knows
 * the size of the member's header saves a read by giving it. */
typedef bool member_filter(const void *context, const struct zip_member *entry, uint32_t *header_size);
bool checksums_add_archive(struct checksums *checksums, struct blob archive, member_filter *is_wanted,
                           const void *context, bool *has_checksums, struct error *error);

/* For a blob_watcher. */
void checksums_see(void *context, const struct blob_place *place, const void *bytes, size_t size);
void checksums_drop_good(struct checksums *checksums);
/* Reads what was not seen, and leaves in `members` only the damaged ones. `progress` may be NULL. */
bool checksums_finish(struct checksums *checksums, const struct engine *engine, struct progress *progress,
                      struct error *error);
