/* What a format reader is given, and how it is listed. A reader fills a catalog from metadata; it looks at
 * values only where nothing else tells two tensors apart. */
#pragma once

#include "catalog/catalog.h"
#include "io/folder.h"

struct loader {
    struct catalog *catalog; /* to fill */
    struct arena *arena;     /* the catalog's */
    struct error *error;
    struct file_set *files;
    array_reader *read;
    const char *key;            /* --key, or NULL */
    const struct catalog *base; /* the weights of --base, or NULL */
    const struct cJSON *config; /* the first config.json in the order of search, not yet checked; or NULL */
    bool wants_state;           /* the optimizer's moments and step, as well as its groups */
    bool keeps_evidence;        /* for verify */
    bool has_used_key;
};

struct format {
    bool (*probe)(const struct folder *folder); /* looks at names only */
    bool (*load)(struct loader *loader, const struct folder *folder);
    const char *looks_for; /* for the message when nothing is found */
    bool is_gathered;      /* holds whole tensors, which may be stale copies of shards in a subfolder */
};

extern const struct format deepspeed_format, dcp_format, dcp_hub_writer_format, rank_files_format,
    fsdp_full_format, hub_format, single_file_format, megatron_dist_format, megatron_ranks_format,
    meta_format;

/* The first format in the table that claims the folder, or NULL. */
const struct format *format_probe(const struct folder *folder);
/* Lists what the formats look for. */
void format_describe_all(char *buffer, size_t size);

/* For choosing among tags. Gives NO_STEP if the tag has no model file. */
bool deepspeed_read_step(struct file_set *files, const struct folder *tag, int64_t *step,
                         struct error *error);

/* The array of a pickled tensor that is not sharded. `context` is the loader. */
struct value;
const struct array *format_plain_tensor(void *context, const struct value *value);

/* Fails for a file that the checkpoint needs and its folder lacks. */
bool format_missing_file(const struct folder *folder, const char *name, struct error *error);
bool format_missing_rank(struct loader *loader, const struct folder *folder, uint64_t rank, uint64_t ranks,
                         const char *name);

/* Each fails past its limit. */
bool format_check_ranks(struct loader *loader, const struct folder *folder, int64_t ranks);
bool format_check_tensors(uint64_t tensors, struct error *error);
bool format_check_pieces(uint64_t pieces, struct error *error);

/* Call after an error that shows files of two saves. Returns false. */
bool format_hint_one_save(struct error *error);
