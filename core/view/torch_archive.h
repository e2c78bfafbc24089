/* Lays a pickle and its tensors out as torch.save does with checksums turned off: a zip whose CRCs are 0. */
#pragma once

#include "view/pickle_writer.h"

/* Ends the pickle, and appends its archive to `out`. */
void torch_archive_write(struct splice *out, struct pickle_writer *pickle);
/* The same, as a file of its own. */
bool torch_archive_save(struct pickle_writer *pickle, struct node *folder, const char *name);

/* Writes archives of one tensor each. Those of one type and shape share all their literal bytes. */
struct tensor_archiver {
    const char *key; /* each archive holds a dict with this key; if NULL, the bare tensor */
    struct arena *arena;
    struct error *error;
    struct map frames;
};

/* Fails if `file` is NULL. `name` is for messages. */
bool tensor_archiver_append(struct tensor_archiver *archiver, struct node *file, const struct array *values,
                            const char *name);
