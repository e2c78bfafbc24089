/* The table of options. */
#pragma once

#include "cli.h"

enum { READERS = MOUNT | EXPORT | RUN | CAT | INFO | VERIFY | DIFF, ALL = READERS | UNMOUNT };

struct setting {
    const char *name, *value; /* `value` is NULL for a flag */
    char letter;
    unsigned commands;
    bool (*apply)(struct invocation *invocation, void *field, char *value);
    size_t field;
    const char *help;
};

/* Ends with an empty one. */
extern const struct setting settings[];
