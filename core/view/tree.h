/* The virtual folder. It does not change once built, so reading it needs no lock. */
#pragma once

#include "catalog/array.h"

struct extent {
    uint64_t offset;
    const struct array *array;
    const char *tensor_name; /* for messages, or NULL */
};

enum node_kind { NODE_FOLDER, NODE_FILE, NODE_LINK };

struct node {
    const char *name;
    uint64_t number; /* no two nodes in a process have the same */
    enum node_kind kind;
    bool is_hidden; /* opens by name, but is not listed or exported */
    void *owner;    /* the root's, which its descendants inherit */

    VECTOR(struct node *) children;
    struct map children_by_name;

    uint64_t size;
    VECTOR(struct extent) extents; /* end to end, none empty */
};

/* `parent` is NULL for a root. Returns NULL if `name` is. */
struct node *node_add(struct node *parent, const char *name, enum node_kind kind, struct arena *arena,
                      struct error *error);
/* Gives a parent to a node that was made without one. */
bool node_adopt(struct node *parent, struct node *child, struct arena *arena, struct error *error);
bool node_copy_children(struct node *folder, const struct node *source, struct arena *arena,
                        struct error *error);
struct node *node_find(const struct node *folder, const char *name);

/* Fails if `file` or `array` is NULL, so that their constructors can be the arguments. */
bool node_append(struct node *file, const struct array *array, const char *tensor_name, struct arena *arena,
                 struct error *error);
/* `text` is borrowed. */
bool node_add_text(struct node *folder, const char *name, const char *text, struct arena *arena,
                   struct error *error);
/* Adds a file that is a source file, whole. */
bool node_add_source(struct node *folder, const char *name, const struct file *source, struct arena *arena,
                     struct error *error);
