/* What a pickle holds, as inert data. Values are shared and may form cycles, so bound every walk.
 * Every accessor takes NULL, or a value of the wrong kind, and then finds nothing. */
#pragma once

#include "base/arena.h"
#include "base/shape.h"

enum value_kind {
    VALUE_NONE,
    VALUE_BOOL,
    VALUE_INTEGER,
    VALUE_REAL,
    VALUE_TEXT,
    VALUE_BYTES,    /* also text with a NUL in it, and integers past 64 bits */
    VALUE_LIST,     /* also tuples and sets */
    VALUE_DICT,     /* keys and values in turn, in order */
    VALUE_GLOBAL,   /* a class or function, by the last part of its name */
    VALUE_OBJECT,   /* a call that was never made */
    VALUE_STORAGE,  /* a torch storage, which lies outside the pickle */
    VALUE_STAND_IN, /* never in a pickle: a reader puts it where a tensor of its own belongs */
};

struct value {
    enum value_kind kind : 16;
    unsigned weight : 16; /* value_bounds_check's own */
    uint32_t count;       /* of items, or of a parsed text's bytes */
    union {
        int64_t integer;
        double real;
        const char *text;
        struct value **items;
        struct object *object;
        void *external;
    };
};

struct object {
    struct value *callable, *arguments, *state;
    struct value *items; /* a list or a dict, for subclasses of those */
};

struct value *value_new(enum value_kind kind, struct arena *arena, struct error *error);
/* Adds to a list or a dict. */
bool value_append(struct value *container, struct value *item, struct arena *arena, struct error *error);

const char *value_text(const struct value *value);
int64_t value_integer(const struct value *value, int64_t otherwise);
bool value_is_none(const struct value *value);

/* The name of a global, or of the global that an object calls. */
const char *value_class(const struct value *value);
bool value_is_a(const struct value *value, const char *class_name);
const struct value *value_argument(const struct value *object, size_t index);
const struct value *value_state(const struct value *object);

/* Lists, tuples, sets and torch.Size. */
bool value_is_list(const struct value *value);
size_t value_length(const struct value *list);
const struct value *value_at(const struct value *list, size_t index);
bool value_shape(const struct value *list, struct shape *shape, struct error *error);

/* Dicts and their subclasses. */
bool value_is_dict(const struct value *value);
size_t value_pairs(const struct value *dict);
const struct value *value_key(const struct value *dict, size_t index);
const struct value *value_item(const struct value *dict, size_t index);
/* A dict's item or an object's attribute. Linear in the dict's size. */
const struct value *value_get(const struct value *value, const char *key);
