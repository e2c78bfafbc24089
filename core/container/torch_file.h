/* Files of torch.save: the zip, the layout from before it, and the archives that DCP packs end to end. */
#pragma once

#include "container/blob.h"
#include "container/value.h"

/* What a persistent id stands for: a VALUE_STORAGE points to one. */
struct torch_storage {
    const char *class_name;
    enum dtype dtype; /* DTYPE_NONE if the class has no equal in safetensors */
    struct blob blob;
    bool is_located;
};

struct torch_file {
    const struct file *file;
    const struct value *root;
    const char *saved_as; /* the stem of the name that it was written under, or NULL */
};

bool torch_file_open(struct torch_file *opened, struct file_set *files, const char *path, struct arena *arena,
                     struct error *error);

/* Parses many files in parallel, and visits them in order on the calling thread. A file's values live
 * only for the visit, so memory does not grow with the number of ranks. */
typedef bool torch_file_visitor(void *context, size_t index, const struct torch_file *file,
                                struct error *error);
bool torch_files_visit(struct file_set *files, const text_list *paths, torch_file_visitor *visit,
                       void *context, struct error *error);

/* Parses the archive that fills `item`, from its start. Only its first storage is located. */
const struct value *torch_item_parse(struct blob *item, bool wants_storage, struct arena *arena,
                                     struct error *error);
