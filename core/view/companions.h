/* The files besides weights and config.json that make a model folder. They are served as they are. */
#pragma once

#include "io/folder.h"
#include "view/tree.h"

#include <cJSON.h>

struct companions {
    struct node *root;
    struct file_set *files;
    text_list *notes;
    struct arena *arena;
    struct error *error;
};

enum companion_set {
    COMPANIONS_TOKENIZER, /* with its chat templates */
    COMPANIONS_PROCESSOR,
    COMPANIONS_GENERATION,
};

/* A set is taken from one folder, since files of two tokenizers would not work together. */
bool companions_found(const struct folder *folder, enum companion_set set);
bool companions_add(const struct companions *companions, const struct folder *folder, enum companion_set set);

/* Adds the Python files that the `auto_map` of `settings` names, and those that they import. */
bool companions_add_code(const struct companions *companions, const struct folder *folder,
                         const cJSON *settings);
