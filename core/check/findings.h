/* What verify has to say. Threads may add to it at once. */
#pragma once

#include "container/json.h"

enum severity {
    SEVERITY_FINDING,
    SEVERITY_WARNING, /* unusual, but a healthy run can cause it */
    SEVERITY_UNCHECKED,
    SEVERITY_COUNT
};

/* The texts are borrowed. */
struct finding {
    enum severity severity;
    const char *kind;
    const char *file, *tensor; /* or NULL */
    const char *message;
};

struct findings {
    pthread_mutex_t lock;
    struct arena arena; /* this and the fields below are under lock */
    VECTOR(struct finding) list;
    struct error error; /* of an addition that failed */
};

void findings_destroy(struct findings *findings);

/* A failure to add shows in findings_to_json. */
void findings_add(struct findings *findings, struct finding finding, const char *format, ...) PRINTF_LIKE(3);
/* For what could not be read. The error's message names the file itself. */
void findings_add_error(struct findings *findings, const struct error *error, const char *file,
                        const char *tensor);

/* Adds `ok`, and a list for each severity, in an order that does not depend on the threads. */
bool findings_to_json(struct findings *findings, cJSON *report, struct error *error);
