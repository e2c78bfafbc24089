/* The parts of the DeepSpeed reader. A tag holds one *slice* per model-parallel rank, and each slice is a
 * model file of working copies, plus one optimizer file per data-parallel rank with its share of the
 * masters, in flat buffers. */
#pragma once

#include "container/torch_file.h"
#include "format/state_dict.h"

/* A parameter's place in a flat buffer. */
struct slot {
    const char *name;
    struct shape shape;
    uint64_t start;
};

typedef VECTOR(struct slot) slot_list;

struct zero_optimizer {
    uint64_t ranks;            /* 0 if the slice has no optimizer files */
    struct torch_file first;   /* the lowest rank's file */
    const struct value *state; /* its optimizer_state_dict */
    const struct value *inner; /* the wrapped torch optimizer's */
    size_t flat_count;
    array_list *parts; /* per flat buffer, each rank's part */
    slot_list *mapped; /* per flat buffer, the names in param_slice_mappings, with flat shapes */
};

struct slice {
    struct loader *loader;
    const struct folder *folder;
    uint64_t index; /* the model-parallel rank */
    struct arena *scratch;
    struct state_dict *state;
    struct torch_file model;
    bool is_stage3, is_pipeline;
    bool has_placed_experts, is_data_first; /* the order of ranks that those bore out */
    struct zero_optimizer optimizer;
    struct map buffers;         /* by name */
    struct map has_own_values;  /* the names that masters or fragments were found for */
    struct map by_start;        /* the working copies by their first values, once that is needed */
    enum dtype working_dtype;   /* of those values */
    const char *stray_masters;  /* the file at which the last search by values found none that are equal */
    enum dtype unlisted_dtype;  /* for masters that have no working copy, once that is needed */
    struct map *states;         /* of all slices: what the optimizer keeps beside each part of the masters */
    text_list *universal_names; /* of all slices: the masters to read once those are joined */
};

enum rank_file { RANK_MODEL_FILE, RANK_OPTIMIZER_FILE };

/* files.c */
const char *zero_model_file(const struct folder *folder, uint64_t slice, bool *is_stage3);
const char *zero_any_model_file(const struct folder *folder);
const char *zero_lowest_rank_file(const struct slice *slice, enum rank_file kind);
bool zero_rank_files(const struct slice *slice, enum rank_file kind, uint64_t ranks, text_list *paths);
bool zero_check_file_name(const struct torch_file *file, struct error *error);
/* Fails unless two files of one save agree on a setting. */
bool zero_check_same(const struct value *value, const struct value *first, const char *what,
                     struct error *error);
/* The same for each key of two dicts. `keys` ends with a NULL key. */
struct zero_key {
    const char *key, *what;
};
bool zero_check_same_keys(const struct value *dict, const struct value *first, const struct zero_key *keys,
                          struct error *error);
bool zero_check_same_model(const struct value *root, const struct value *first, struct error *error);
/* Leaves in `paths` only the files whose pickle, by its checksum, no earlier one has, or that seem damaged.
 */
bool zero_drop_repeated_pickles(const struct slice *slice, text_list *paths);
bool zero_version_is_before(const struct slice *slice, unsigned minor, unsigned patch);

/* optimizer.c */
bool zero_read_optimizer(struct slice *slice);
/* Adds the groups of `inner` that the catalog does not have yet, and empty ones up to `count`. */
bool zero_add_groups(struct slice *slice, const struct value *inner, size_t count);

/* Gives the group of each of stage 3's flat buffers. */
bool zero_find_sub_groups(struct slice *slice, int **groups);

/* A tensor of an optimizer's state, or the swap file that it stands for. */
const struct array *zero_read_part(struct slice *slice, size_t rank, const struct value *value);

/* moments.c */
const struct value *zero_state_of(const struct slice *slice, const struct value *inner, size_t flat,
                                  size_t chunk);
bool zero_keep_state(struct slice *slice, size_t rank, const struct array *master, const struct value *state);
/* Call once the masters are whole. */
bool zero_attach_states(const struct slice *first);

/* slice.c */
bool zero_read_slice(struct slice *slice);
/* One dict, or a list with a dict per flat buffer, or NULL. */
const struct value *zero_param_shapes(const struct slice *slice);
bool zero_read_slots(struct slice *slice, const struct value *shapes, slot_list *slots);
bool zero_set_master(struct slice *slice, const char *name, const struct array *master, int group);
/* Leaves the working copies as the only values, and records why. */
bool zero_lose_masters(struct slice *slice, const char *reason);

/* Each places one kind of masters. */
bool zero_place_stage0(struct slice *slice);
bool zero_place_flat_groups(struct slice *slice);
bool zero_place_stage3(struct slice *slice);
bool zero_place_universal(struct slice *slice);
bool zero_place_slots(struct slice *slice, const struct array *flat, const slot_list *slots, int group);

/* nameless.c. Each finds the working copies that `flat` is the master of, if just one layout fits. `mapped`
 * may be NULL. */
bool zero_find_slots(struct slice *slice, const struct array *flat, uint64_t max_padding,
                     const slot_list *mapped, slot_list *slots, bool *is_found);
bool zero_find_slots_by_values(struct slice *slice, const struct array *flat, uint64_t max_padding,
                               const slot_list *mapped, slot_list *slots, bool *is_found);
bool zero_lose_nameless_masters(struct slice *slice);
/* For masters of experts, in `path`, that round to no expert file's weights. Returns false. */
bool zero_refuse_stray_experts(const struct slice *slice, const char *path);

/* experts.c. `slots` has one expert rank's own names, or is NULL if none were saved. */
bool zero_read_experts(struct slice *slice);
bool zero_place_experts(struct slice *slice, size_t group, uint64_t partitions, const slot_list *slots);

/* The parts of one expert rank's flat buffer, which `partitions` of all the ranks hold. */
bool zero_expert_parts(struct slice *slice, const array_list *all, uint64_t partitions, uint64_t expert_rank,
                       bool is_data_first, array_list *parts);

/* auto_ep.c */
bool zero_is_auto_ep(const struct slice *slice);
bool zero_check_auto_ep(const struct slice *slice);
/* Appends a slot for each expert in one expert rank's stack. */
bool zero_unstack_slot(struct slice *slice, const struct slot *stacked, uint64_t expert_rank,
                       slot_list *slots);
bool zero_stack_experts(struct slice *slice);

/* pipeline.c */
bool zero_read_layers(struct slice *slice);
bool zero_shape_mapped_slots(struct slice *slice, slot_list *slots);
bool zero_merge_tied_layers(struct slice *slice);

/* tensor_parallel.c */
/* Leaves the whole tensors in the first catalog. */
bool zero_join_slices(const struct slice *first, struct catalog **catalogs, size_t count);

/* universal.c */
bool zero_is_universal(const struct folder *folder);
/* Whether an array only holds the place of a master that is read once the slices are joined. */
bool zero_is_stand_in(const struct array *array);
bool zero_read_universal_masters(const struct slice *first);
