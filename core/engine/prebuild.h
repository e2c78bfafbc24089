/* Builds the next chunks of a file on background threads, for a reader that asks for one small range at a
 * time. That is how the kernel reads a mount that root did not make, and each request would otherwise wait
 * for its own rebuilding. */
#pragma once

#include "view/tree.h"

enum { PREBUILD_CHUNK_BYTES = 512 << 10 };

typedef bool prebuild_function(const void *context, const struct node *file, uint64_t offset, size_t size,
                               void *out, struct error *error);

/* Starts no thread until there is work. */
struct prebuilder *prebuilder_new(prebuild_function *build, const void *context, unsigned threads,
                                  struct error *error);
void prebuilder_free(struct prebuilder *prebuilder);

/* Asks for the chunks that follow `offset`. */
void prebuilder_request(struct prebuilder *prebuilder, const struct node *file, uint64_t offset);
/* Gives a range that lies within one chunk, or returns false if nobody has built it or is building it. */
bool prebuilder_take(struct prebuilder *prebuilder, const struct node *file, uint64_t offset, size_t size,
                     void *out);
