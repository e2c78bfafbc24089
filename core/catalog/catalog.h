/* A model as named tensors: what every format reader produces and every transform changes. */
#pragma once

#include "catalog/evidence.h"

enum { NO_GROUP = -1, NO_STEP = -1 };

/* Trainers save steps as floats too. NO_STEP for a number that counts none, such as NaN. */
static inline int64_t step_from_number(double number)
{
    return number >= 0 && number < 1e18 ? (int64_t)number : NO_STEP;
}

struct tensor {
    const char *name;
    const struct array *values; /* at the highest precision saved; NULL while only a base model has them */
    const struct array *working_copy; /* `values` in the working dtype, if the trainer saved that too */
    enum dtype working_dtype;         /* what the trainer would have saved, had it gathered the model */
    int group;                        /* the optimizer's */
    const char *tied_to;              /* the name that this one repeats */
    bool is_own_parameter;    /* an optimizer lists it by name, so it repeats no other that is listed */
    bool is_restored_on_load; /* a tied name that transformers fills in by itself */
    bool is_from_base;
    unsigned position; /* in its group, where the optimizer's order is not the catalog's; else 0 */
    struct parameter_state *state; /* the optimizer's, if it was asked for */
};

typedef VECTOR(struct tensor *) tensor_list;

struct catalog {
    struct arena *arena;
    tensor_list tensors; /* in the model's own order, where the files keep it */
    struct map by_name;
    text_list groups; /* each one's settings, as a JSON object */

    const char *format; /* as `ckptfs info` prints it */
    uint64_t ranks;
    int64_t step;
    const char *derived_config;        /* a config.json made from the trainer's own records, or NULL */
    const char *derived_config_origin; /* the file that holds those */
    text_list notes;                   /* what the user should know, one sentence each */

    const char *masters_lost; /* why `values` are only the working copies, though training had masters */
    const char *state_lost;   /* why the tensors' optimizer states are not to be used */
    bool may_omit_frozen;     /* the trainer can leave frozen parameters out, names and all */
    bool omits_frozen;        /* and the files say that it did */
    enum dtype frozen_dtype;  /* the type that it held them in, if known */
    text_list modules;        /* the path of each of the live model's modules, parents first, if recorded */
    bool is_untranslated; /* no table knows its architecture, so it keeps its trained names and gets no config
                           */
    bool has_hub_names;   /* save_pretrained has already renamed and dropped what it does */
    bool has_guessed_shapes; /* no whole shape is recorded, so a lost rank only makes tensors shorter */
    struct evidence evidence;
    const struct late_state *late_state; /* NULL unless the optimizer's state is still to be read */
};

struct catalog *catalog_new(struct arena *arena, struct error *error);
/* The copy's tensors can be changed without touching the original's. */
struct catalog *catalog_copy(const struct catalog *catalog, struct error *error);

/* Copies the name. Fails if `values` is NULL, so that an array's constructor can be the argument. */
struct tensor *catalog_add(struct catalog *catalog, const char *name, const struct array *values,
                           struct error *error);
/* Adds a copy of `like` under another name. */
struct tensor *catalog_add_like(struct catalog *catalog, const char *name, const struct tensor *like,
                                struct error *error);
/* Takes a NULL catalog as empty. */
struct tensor *catalog_find(const struct catalog *catalog, const char *name);
/* Also finds a tensor of a base model that was published without its head, and so without the first part
 * of each name, as GPT-2 was. */
struct tensor *catalog_find_in_base(const struct catalog *base, const char *name);

/* Appends each tensor's name, which is borrowed. */
bool catalog_list_names(const struct catalog *catalog, text_list *names, struct arena *arena,
                        struct error *error);

/* Removes every tensor. */
void catalog_clear(struct catalog *catalog);
/* Call after assigning to names. A tensor whose name is now NULL is removed; ties follow the renames. */
bool catalog_reindex(struct catalog *catalog, struct error *error);

/* Makes `copy` another name for `original`. */
void tensor_tie(struct tensor *copy, const struct tensor *original);
/* Call after changing a tensor that others are tied to. */
void catalog_refresh_ties(struct catalog *catalog);

bool catalog_note(struct catalog *catalog, const char *note, struct error *error);

/* The castable type that holds the most elements, or DTYPE_NONE. */
enum dtype catalog_main_dtype(const struct catalog *catalog);
