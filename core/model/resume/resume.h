/* What the three kinds of checkpoint that transformers' Trainer resumes from have in common. */
#pragma once

#include "catalog/parameter_state.h"
#include "model/views.h"
#include "view/torch_archive.h"

enum adam_state { ADAM_STEP, ADAM_EXP_AVG, ADAM_EXP_AVG_SQ, ADAM_STATE_COUNT };

extern const char *const adam_state_names[ADAM_STATE_COUNT];

struct resume_parameter {
    const struct tensor *tensor;
    const struct array *state[ADAM_STATE_COUNT]; /* all NULL if it never had a gradient */
    size_t module_index, catalog_index;          /* for sorting */
};

struct resume_group {
    size_t source; /* the saved group whose settings it has */
    cJSON *settings;
    VECTOR(struct resume_parameter) parameters;
};

struct resume {
    struct model *model;
    struct view_request *request;
    struct arena *arena; /* the model's */
    struct error *error;
    struct arena scratch;
    const struct folder *checkpoint;
    cJSON *saved_settings;              /* owns each group's */
    VECTOR(struct resume_group) groups; /* as the optimizer that resumes will have them */
    const struct value *scheduler;      /* its state_dict */
};

/* resume.c */

extern const char *const trainer_file_names[TRAINER_FILE_COUNT];

/* Fills `trainer_files`. */
void resume_open_sources(struct model *model);
/* `resume` is zeroed. Fails with the reason unless the source is Trainer's, with Adam's state. */
bool resume_start(struct resume *resume, struct model *model, struct view_request *request,
                  struct error *error);
/* For CLEANUP. */
void resume_free(struct resume *resume);
/* Gives NULL if the checkpoint has no such file, and fails if it has one that cannot be served. */
bool resume_find_file(struct resume *resume, enum trainer_file kind, const struct file **file);
/* Serves one of the checkpoint's own files as it is, if it is there. */
bool resume_pass_through(struct resume *resume, enum trainer_file kind);
/* An fp32 scalar. */
const struct array *resume_scalar(struct resume *resume, float value);

/* groups.c */

bool resume_read_groups(struct resume *resume);
/* Where one group has every parameter, as under an optimizer from DeepSpeed's config or FSDP1's flat
 * parameters, makes Trainer's two, each with that group's settings. */
bool resume_split_group(struct resume *resume);
/* Puts the parameters in the order of an optimizer that is made without FSDP, or fails if that is unknown. */
bool resume_settle_order(struct resume *resume);

/* scheduler.c */

bool resume_read_scheduler(struct resume *resume);
/* Whether it is one of DeepSpeed's own, which no other trainer has. */
bool resume_has_deepspeed_scheduler(const struct resume *resume);
/* For an optimizer that has the first `group_count` groups. */
bool resume_write_scheduler(struct resume *resume, struct pickle_writer *pickle, size_t group_count);
/* Adds scheduler.pt. */
bool resume_add_scheduler(struct resume *resume);

/* torch_optimizer.c */

/* Completes the settings for torch's AdamW, and adds the small files that Trainer reads beside its state. */
bool resume_prepare_for_torch(struct resume *resume);
/* The optimizer's state_dict, with the parameters named or else counted. */
void resume_write_optimizer(const struct resume *resume, struct pickle_writer *pickle, bool has_names);
void resume_write_names(const struct resume_group *group, struct pickle_writer *pickle);
