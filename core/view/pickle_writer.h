/* Writes pickles of protocol 2. Plain data and tensors pass torch.load's weights_only. */
#pragma once

#include "container/value.h"
#include "view/splice.h"

#include <cJSON.h>

enum { PICKLE_MEMO_SLOTS = 32 };

struct pickle_writer {
    struct splice out;
    array_list storages; /* of the tensors, in the order of their keys */
    const char *globals[PICKLE_MEMO_SLOTS];
    size_t global_count;
};

enum pickle_bracket {
    PICKLE_TUPLE,
    PICKLE_LIST,
    PICKLE_DICT,          /* keys and values in turn */
    PICKLE_PERSISTENT_ID, /* a tuple */
    /* These follow a global: */
    PICKLE_ARGUMENTS, /* calls it */
    PICKLE_FIELDS,    /* makes an instance, from names and values in turn */
    PICKLE_STATE,     /* makes an instance, from a tuple for its __setstate__ */
};

struct pickle_writer pickle_start(struct arena *arena, struct error *error);
void pickle_stop(struct pickle_writer *pickle);
/* For CLEANUP. */
void pickle_free(struct pickle_writer *pickle);

void pickle_begin(struct pickle_writer *pickle, enum pickle_bracket bracket);
void pickle_end(struct pickle_writer *pickle, enum pickle_bracket bracket);

void pickle_none(struct pickle_writer *pickle);
void pickle_bool(struct pickle_writer *pickle, bool value);
void pickle_integer(struct pickle_writer *pickle, int64_t value);
/* An integer whose four little-endian bytes are found only when they are read. */
void pickle_lazy_integer(struct pickle_writer *pickle, const struct array *bytes);
void pickle_text(struct pickle_writer *pickle, const char *text);
/* `name` must outlive the writer, and belong to one module only. */
void pickle_global(struct pickle_writer *pickle, const char *module, const char *name);
/* As a tuple. */
void pickle_shape(struct pickle_writer *pickle, const struct shape *shape);
void pickle_tensor(struct pickle_writer *pickle, const struct array *values);
/* A dict's item whose value is an integer. */
void pickle_integer_item(struct pickle_writer *pickle, const char *key, int64_t value);

/* A scalar, or an array of them, which becomes a tuple. */
void pickle_json(struct pickle_writer *pickle, const cJSON *json);
/* Writes again what was read from a pickle. Fails unless it is small, plain data. */
void pickle_value(struct pickle_writer *pickle, const struct value *value);
