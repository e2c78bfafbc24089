/* Builds a file's contents from literal bytes and arrays. After a failure further writes do nothing, so
 * only the end needs checking. */
#pragma once

#include "view/tree.h"

/* Set `arena` and `error` to start. */
struct splice {
    struct arena *arena;
    struct error *error;
    bool has_failed;
    uint64_t size;
    array_list parts;
    uint8_t *pending; /* the literal bytes after the last part */
    size_t pending_size, pending_capacity;
};

/* For CLEANUP. `parts` lives on, in the arena. */
void splice_free(struct splice *splice);

void splice_bytes(struct splice *splice, const void *bytes, size_t size);
void splice_text(struct splice *splice, const char *text);
/* Little-endian. */
void splice_integer(struct splice *splice, uint64_t value, size_t width);
/* A NULL array, as a failed constructor gives, is a failure. */
void splice_array(struct splice *splice, const struct array *array);
void splice_join(struct splice *splice, const struct splice *other);

/* Leaves everything in `parts`. */
bool splice_finish(struct splice *splice);
/* These finish too. The first fails if `file` is NULL. */
bool splice_append_to(struct splice *splice, struct node *file);
bool splice_save(struct splice *splice, struct node *folder, const char *name);
