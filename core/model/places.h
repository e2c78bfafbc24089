/* The folders that may give a checkpoint what it lacks of a model folder: the config, the tokenizer and the
 * base model. */
#pragma once

#include "model/model.h"
#include "view/companions.h"

/* Lists them in the order of search, and finds the base. */
bool places_find(struct model *model, struct error *error);
/* Fails if `folder` is NULL. */
bool places_add(struct model *model, const struct folder *folder, struct error *error);
/* Adds the folder of `base_name`, if there is one and no base yet. */
bool places_add_named_base(struct model *model, struct error *error);

/* The value of an option: a folder, a file in one, or a name in the Hugging Face cache. */
const struct folder *places_open_given(struct model *model, const char *option, const char *given,
                                       struct error *error);
/* A model's folder that the checkpoint's own files name, or NULL. */
const struct folder *places_open_named(struct model *model, const char *name,
                                       bool (*is_wanted)(const struct folder *));

/* These give NULL if no folder has the files. */
const struct folder *places_find_companions(const struct model *model, enum companion_set set);
const struct folder *places_find_tokenizer(struct model *model, struct error *error);
