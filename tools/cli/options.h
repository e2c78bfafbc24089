/* The table of options. */
#pragma once

#include "cli.h"

enum { READERS = MOUNT | EXPORT | RUN | CAT | INFO | VERIFY | DIFF, ALL = READERS | UNMOUNT };

struct setting {
    const char *name, *value; /* `value` is NULL for a flag */
    char letter;
    unsigned commands;
    enum { TAKES_NOTHING, TAKES_LIBRARY_VALUE, TAKES_FOLDER, TAKES_LIST } kind;
    size_t flag; /* its place in the invocation, if it takes nothing */
    const char *help;
};

/* Ends with an empty one. */
extern const struct setting settings[];
