/* The transforms for a run that trained a PEFT adapter, in the order that they are used. */
#pragma once

#include "transform/adapter/peft_name.h"
#include "transform/base_names.h"

#include <cJSON.h>

#define ADAPTER_VIEW_HINT "--view adapter serves the adapter by itself, for PEFT to load."
#define ADAPTER_ALPHA_HINT                                                                                   \
    "Give --adapter-config the run's adapter_config.json, or for a plain LoRA give --lora-alpha."

struct adapter {
    const char *prefix;      /* what the live model's names have before the base model's own */
    size_t wrapper_size;     /* how much of that is a wrapper of the user's, and not PEFT's */
    text_list names;         /* of the adapters: at least one */
    bool lacks_its_name;     /* PEFT chose the tensors and removed the name, as it does to save them */
    cJSON *settings;         /* of adapter_config.json; the owner of the adapter frees them */
    const char *origin;      /* the file that they came from, or NULL */
    bool is_on_base_model;   /* the frozen weights are not the run's own */
    const char *unlike_live; /* one of those that the live model held in another form, or NULL */
    bool is_order_given;     /* the user named the settings, and so vouches for the order of their patterns */
    struct map hub_names;    /* by live name, where the base model has a tensor under another */
};

/* One layer's LoRA. */
struct lora {
    const char *module; /* with the prefix and a final dot */
    const struct tensor *down, *up, *magnitudes;
    bool is_embedding;
};

typedef VECTOR(struct lora *) lora_list;

/* adapter.c */

/* Leaves `*adapter` NULL if the names show none. */
bool adapter_recognize(const struct catalog *catalog, struct adapter **adapter, struct error *error);
/* Finds each layer's factors, and fails where they are not a whole, plain LoRA's. */
bool adapter_list_loras(const struct catalog *catalog, lora_list *loras, struct arena *arena,
                        struct error *error);
/* The frozen weight that `module` wraps, or NULL. */
struct tensor *adapter_find_weight(const struct catalog *catalog, const char *module);
/* Whether PEFT saved the tensors. Other libraries' adapters have no name either, but lack its prefix too. */
bool adapter_is_in_file_form(const struct adapter *adapter);
/* Gives the tensors the names that they have in the live model. */
bool adapter_restore_names(const struct adapter *adapter, struct catalog *catalog, struct error *error);
/* Fails with the message so far, and points to the adapter view. */
#define adapter_refuse(error, ...)                                                                           \
    (error_record(error, ERROR_UNSUPPORTED, __VA_ARGS__), error_hint(error, ADAPTER_VIEW_HINT))

/* settings.c */

/* Adds to `settings` what the tensors show of a LoRA, which is all but its scaling. */
bool adapter_infer_settings(struct adapter *adapter, const struct catalog *catalog, struct error *error);
/* Fails unless the settings give the scaling, or the method needs none. */
bool adapter_check_scaling(const struct adapter *adapter, struct error *error);
/* Fails unless the adapter is one LoRA that, added to the frozen weights, gives the trained model. */
bool adapter_check_foldable(const struct adapter *adapter, struct error *error);
/* Fails unless the live model's frozen weights were the base model's. */
bool adapter_check_base_unchanged(const struct adapter *adapter, struct error *error);
/* `config` is the model's, or NULL. */
bool adapter_check_unquantized(const cJSON *config, struct error *error);
/* Whether the task gives the model another head than the language model's. */
bool adapter_replaces_head(const struct adapter *adapter);

/* scaling.c */

/* Gives each LoRA's scale, and fails if the settings contradict its tensors. */
bool adapter_find_scales(const struct adapter *adapter, const lora_list *loras, float *scales,
                         struct error *error);

/* frozen.c */

bool adapter_needs_base(const struct adapter *adapter, const struct catalog *catalog);
/* Adds the base model's weights, under the names that they have inside PEFT's wrappers. */
bool adapter_fill(struct adapter *adapter, struct catalog *catalog, const struct base_model *base,
                  array_reader *read, struct error *error);

/* merge.c */

/* For an adapter that is foldable, leaves the model that PEFT's merge_and_unload would. `config` may be NULL.
 * The tensors that the adapter changed are marked `is_own_parameter`, and no others are. */
bool adapter_merge(const struct adapter *adapter, struct catalog *catalog, const cJSON *config,
                   struct error *error);

/* embeddings.c */

/* Whether a name, without PEFT's markers, is that of a token embedding or of a language model's head. */
bool adapter_names_a_table(const char *name);
/* After a merge: makes the config say so if the adapter changed an embedding or a head that it ties. */
bool adapter_untie(const struct adapter *adapter, struct catalog *merged, cJSON *config, struct error *error);

/* extract.c */

/* Leaves what PEFT saves of the adapter called `name`, in a catalog that has its names as they were read. */
bool adapter_extract(const struct adapter *adapter, const char *name, struct catalog *catalog,
                     const struct catalog *base, struct error *error);
