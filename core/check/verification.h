/* The parts of verify. */
#pragma once

#include "check/checksums.h"
#include "model/model.h"

/* How many elements have some fault. */
struct tally {
    uint64_t count, first;
};

enum copy_kind { COPY_WORKING, COPY_REPLICA, COPY_TIE, COPY_KIND_COUNT };

struct copy {
    enum copy_kind kind;
    enum severity severity; /* of a difference */
    const char *name;
    const struct array *values;
    struct tally differing;
};

/* An array that is read once, together with all that should equal it. */
struct subject {
    const char *name;
    const char *moment; /* or NULL */
    const struct array *values;
    VECTOR(struct copy) copies;
    bool is_scanned; /* for NaN and Inf; a mere piece of a tensor may have padding */
    bool may_be_infinite;
    struct tally nans, infinities;
};

struct verification {
    struct model *model;
    const struct catalog *catalog; /* NULL if the checkpoint could not be opened */
    struct arena arena;
    struct findings findings;
    struct checksums checksums;
    struct progress progress;
    VECTOR(struct subject *) subjects;
    pthread_mutex_t tally_lock;
    uint64_t files;
};

/* archives.c */
bool verification_list_archives(struct verification *verification, struct error *error);

/* subjects.c */
bool verification_list_subjects(struct verification *verification, struct error *error);

/* values.c */
bool verification_check_values(struct verification *verification, struct error *error);

/* steps.c */
bool verification_check_steps(struct verification *verification, struct error *error);
