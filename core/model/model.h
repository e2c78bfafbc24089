/* One opened checkpoint: runs the stages in order, and owns all that they make. */
#pragma once

#include "ckptfs.h"
#include "engine/engine.h"
#include "format/locate.h"

#include <cJSON.h>

/* A folder that may supply the config, the tokenizer or frozen weights. */
struct place {
    const struct folder *folder;
    bool is_another_model; /* as its config shows */
};

struct view_status {
    const char *path;
    const char *absence; /* why it is not there, or NULL */
};

enum trainer_file { TRAINER_STATE, TRAINER_RNG, TRAINER_SCALER, TRAINER_SCHEDULER, TRAINER_FILE_COUNT };

struct model {
    const struct ckptfs_options *options;
    struct arena arena;
    struct file_set files;
    struct engine engine;
    struct location location;

    VECTOR(struct place) places; /* in the order of search */
    const struct folder *base_folder;
    const char *base_name; /* as the checkpoint's own files give it, found or not */
    struct catalog *base;  /* its weights, or NULL */
    struct error base_error;

    cJSON *likely_config; /* the first in the order of search, for readers that need one */
    cJSON *config;
    const struct folder *config_folder;
    const char *config_origin, *tokenizer_origin;

    struct catalog *trained; /* under the model's own names, at the highest precision */
    bool is_whole;           /* the top view needs the base's weights and the config, so they are in place */
    struct catalog *named;   /* `trained` under the names that were asked for */
    struct catalog *served;  /* what the top view holds */
    struct node *root, *companions;
    const struct file *trainer_files[TRAINER_FILE_COUNT]; /* for resuming; NULL unless fit to serve */

    pthread_mutex_t views_lock;       /* once the model is open, guards `arena` and these two */
    struct node *hidden;              /* .ckptfs/, which is empty until it is entered */
    VECTOR(struct view_status) views; /* those in it */

    struct adapter *adapter;  /* NULL unless PEFT trained one; and then: */
    struct catalog *as_saved; /* `trained` as the files have it, without the base model's weights */
    struct catalog *merged;   /* `trained` with the adapter folded in, if that is what is served */

    struct model *earlier; /* under --average, the checkpoints before this one */
    size_t earlier_count;
    char averaged_tags[256];

    mode_t readable;
    struct timespec modified;
};

/* Call model_close whether or not it succeeds. For a run that is served lazily, it stops once the source
 * is known to be one, and leaves `root` NULL. */
bool model_open(struct model *model, const char *source, const struct ckptfs_options *options,
                struct error *error);
void model_close(struct model *model);
/* The steps of model_open. model_read stops at a run that is served lazily, and leaves `trained` NULL. */
bool model_start(struct model *model, const struct ckptfs_options *options, struct error *error);
bool model_read(struct model *model, const char *source, const char *tag, struct error *error);
/* If the failure asks for --base, says what is known of the base instead. Returns false. */
bool model_explain_base(const struct model *model, struct error *error);
/* Adds to `trained` what only the base has, chooses the config, and settles the names and ties. */
bool model_complete(struct model *model, struct error *error);

/* views.c. Call before looking into any folder of a model, from any thread. */
bool model_enter(const struct node *folder, struct error *error);
/* model_describe, for a model that is open and whose other views may be being built. */
cJSON *model_describe_views(const struct model *described, bool lists_tensors, struct error *error);

/* config_search.c */
bool model_load_likely_config(struct model *model, struct error *error);
bool model_choose_config(struct model *model, struct error *error);
/* A config.json that the user did not name, provided that it is safe to serve. `path` may be NULL. */
cJSON *model_load_found_config(struct model *model, const char *path, struct error *error);

/* companion_search.c */
bool model_add_companions(struct model *model, struct error *error);

/* naming.c. The first works on `trained`; the second takes `named` to what save_pretrained would write. */
bool model_settle_names(struct model *model, struct error *error);
bool model_give_hub_names(struct model *model, struct error *error);

/* describe.c */
cJSON *model_describe(const struct model *model, bool lists_tensors, struct error *error);
