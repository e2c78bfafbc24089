/* The Llama-like classes of transformers that trainers with names of their own can be translated to: what
 * a config says of one, and which tensors it then has. */
#pragma once

#include "catalog/catalog.h"

#include <cJSON.h>

enum decoder_trait {
    TRAIT_QKV_BIAS = 1 << 0,
    TRAIT_OUTPUT_BIAS = 1 << 1,
    TRAIT_MLP_BIAS = 1 << 2,
    TRAIT_QK_NORM = 1 << 3,
    TRAIT_MIXTRAL_EXPERTS = 1 << 4,
    TRAIT_QWEN_EXPERTS = 1 << 5,
    TRAIT_SHARED_EXPERT = 1 << 6,
};

struct decoder {
    const cJSON *config; /* borrowed */
    const char *model_type;
    unsigned traits;
    uint64_t layers, hidden, heads, key_heads, head_size, vocabulary, experts;
};

bool decoder_is_known(const cJSON *config);
bool decoder_read(const cJSON *config, struct decoder *decoder, struct error *error);

/* Fails unless `hub` has exactly the decoder's tensors, in their shapes. The head may be absent, and the
 * vocabulary may have any size. */
bool decoder_check(const struct decoder *decoder, const struct catalog *hub, struct error *error);
