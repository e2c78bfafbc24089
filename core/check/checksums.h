/* The CRCs of the members of a checkpoint's zips. Most of their bytes are seen while the tensors are read,
 * and only the rest is read here. */
#pragma once

#include "check/crc_runs.h"
#include "check/findings.h"
#include "engine/engine.h"

struct member {
    struct blob_place place;
    uint64_t size;
    uint32_t stated_crc;
    const char *name;
    pthread_mutex_t lock;
    struct crc_runs runs; /* under lock */
};

/* Zero-initialise, and set `findings`. */
struct checksums {
    struct findings *findings;
    pthread_mutex_t lock;
    struct arena arena;            /* this and the fields below are under lock while archives are added */
    VECTOR(struct member) members; /* those not yet known to be good; by place, once indexed */
    uint64_t count, bytes;         /* of all members that have a checksum */
    uint64_t pending_bytes;        /* of `members` */
};

void checksums_destroy(struct checksums *checksums);

/* Takes a whole file or one of DCP's items, from any thread. Damage is a finding, not a failure. */
void checksums_add_archive(struct checksums *checksums, struct blob archive);
/* Call between the last archive and the first read. */
void checksums_index(struct checksums *checksums);
/* The member that holds a place, or NULL. */
struct member *checksums_find(const struct checksums *checksums, const struct blob_place *place);

/* For a blob_watcher. */
void checksums_see(void *context, const struct blob_place *place, const void *bytes, size_t size);
/* Reads what was not seen. Leaves in `members` only those whose checksum differs, each with one run. */
bool checksums_finish(struct checksums *checksums, const struct engine *engine, struct progress *progress,
                      struct error *error);
