/* How the trainers that have model code of their own name and pack a decoder's tensors. */
#pragma once

#include "transform/decoder.h"

/* What a Hub tensor is of the trained one. */
enum recipe {
    RECIPE_WHOLE,
    RECIPE_NO_WEIGHT, /* a table that the model computes from its config */
    RECIPE_NORM,      /* whose scale may be saved less one */
    RECIPE_PADDED_VOCABULARY,
    RECIPE_ROTATED, /* rows that may be in rotary pairs */
    RECIPE_QUERIES, /* of a fused tensor that holds, per key-value head, its queries, its key and its value */
    RECIPE_KEYS,
    RECIPE_VALUES,
    RECIPE_FIRST_HALF,
    RECIPE_SECOND_HALF,
    RECIPE_EACH_EXPERT, /* along the first dimension, whose index is the Hub name's last number */
};

/* A name is a pattern of text_match. A bias follows the rules of its weight, and every rule that matches
 * gives a tensor. */
struct name_rule {
    const char *trained, *hub;
    enum recipe recipe;
    unsigned trait; /* that the decoder must have, or 0 */
};

struct native_family {
    const char *trainer;
    const char *embedding;
    const struct name_rule *rules; /* until one with no name */
    const char *const *model_types;
    const char *const
        *with_rotary_pairs; /* those of them that rotate neighbours, where the Hub's rotate halves */
};

extern const struct native_family meta_family, megatron_family;
