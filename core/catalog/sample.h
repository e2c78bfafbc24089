/* Telling tensors apart by their values, where the files record nothing else that does. */
#pragma once

#include "catalog/array.h"

/* Hashes all of a small array, and evenly spread runs of a large one, its first and last among them. */
bool array_sample(const struct array *array, array_reader *read, uint64_t *digest, struct error *error);

bool array_is_sampled_whole(const struct array *array);
/* Hashes only the first few elements. */
bool array_sample_start(const struct array *array, array_reader *read, uint64_t *digest, struct error *error);

/* Whether `array`, cast to the type of `other`, has the same count and the same sample. */
bool array_samples_match(const struct array *array, const struct array *other, array_reader *read,
                         bool *match, struct error *error);
/* The same test on only the first few elements, for checks that are made on every tensor. */
bool array_starts_match(const struct array *array, const struct array *other, array_reader *read, bool *match,
                        struct error *error);

enum sample_size { SAMPLE_SPREAD, SAMPLE_START };

struct array_pair {
    const struct array *array, *other;
    bool match;
};

typedef VECTOR(struct array_pair) array_pair_list;

/* Either test on many pairs, whose reads slow storage then answers side by side. Sets each `match`. */
bool array_pairs_compare(const array_pair_list *pairs, enum sample_size size, array_reader *read,
                         struct error *error);

/* Hashes a few elements from the middle. Gives 0 unless they vary as trained weights do, since arrays of
 * zeros or ones are alike for no reason. */
bool array_fingerprint(const struct array *array, array_reader *read, uint64_t *print, struct error *error);
