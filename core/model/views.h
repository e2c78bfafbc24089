/* The folders that a checkpoint can be shown as. One is at the top, and the others are in .ckptfs/. */
#pragma once

#include "model/model.h"
#include "transform/transform.h"

struct view_request {
    struct node *folder; /* to fill; dropped if the view fails */
    struct precision precision;
    struct catalog *shown; /* set by the view: the tensors that `info` describes if it is at the top */
    bool may_overflow;     /* set by the view: it casts to fp16 what training did not hold in fp16 */
};

/* Fails with the reason where the checkpoint lacks what the view needs. */
typedef bool view_builder(struct model *model, struct view_request *request, struct error *error);

view_builder view_model, view_master, view_optimizer, view_adapter;
view_builder view_resume_plain, view_resume_fsdp, view_resume_deepspeed;

/* Builds `root` from `trained`. */
bool model_build_views(struct model *model, struct error *error);
/* Whether any view that will be built needs the optimizer's state. */
bool model_needs_state(const struct model *model);

/* Copies a catalog at the request's precision. */
struct catalog *view_cast(struct view_request *request, const struct catalog *catalog, struct error *error);
/* Adds the tokenizer and the like. */
bool view_add_companions(struct model *model, const struct view_request *request, struct error *error);
/* Fails with the reason unless some tensor of `trained` has optimizer state, and all of it could be read. */
bool view_check_state(const struct model *model, struct error *error);
uint64_t view_max_shard_bytes(const struct model *model);
