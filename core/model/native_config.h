/* The config of a checkpoint whose names are Megatron's, torchtitan's or Meta's. Its shapes say little until
 * it is translated, so a config is tried by translating a copy. */
#pragma once

#include "model/model.h"

/* Fails, with the contradiction as its message, if the config is not this model's. What training changed,
 * such as the vocabulary or the rotary base, is corrected and noted. */
bool native_config_reconcile(struct model *model, cJSON *config, const cJSON *derived, struct error *error);

/* The last in the order of search. Leaves `model->config` NULL, with a note, if the records fall short. */
bool native_config_use_derived(struct model *model, const cJSON *derived, struct error *error);

/* Keeps the rows that the config would cut off as padding, where the tokenizer has tokens for them. */
bool native_config_keep_tokens(struct model *model, const struct folder *tokenizer, struct error *error);
