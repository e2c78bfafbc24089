/* Lays out a folder of torch.distributed.checkpoint as one rank would save it: every tensor is one chunk. */
#pragma once

#include "view/torch_archive.h"

enum { DCP_MAX_PATH = 4 };

/* Where an item lies in the nested state dict. Its key is the parts, joined by dots. */
struct dcp_path {
    const char *parts[DCP_MAX_PATH]; /* the unused ones are NULL */
    unsigned list_part;              /* the one that is a position in a list; 0 if none is */
};

struct dcp_writer {
    struct node *folder, *data;
    struct tensor_archiver archiver;
    struct arena scratch;
    VECTOR(struct dcp_written) items;
};

/* `writer` is zeroed. */
bool dcp_writer_start(struct dcp_writer *writer, struct node *parent, const char *name, struct arena *arena,
                      struct error *error);
/* For CLEANUP. */
void dcp_writer_free(struct dcp_writer *writer);

/* The path's texts are borrowed until the writer is finished, and so is `name`, for good, for messages. */
bool dcp_writer_add_tensor(struct dcp_writer *writer, struct dcp_path path, const struct array *values,
                           const char *name);
/* Adds an item that is no tensor, from an archive of torch.save. */
bool dcp_writer_add_archive(struct dcp_writer *writer, struct dcp_path path, struct splice *archive);
/* Adds .metadata. */
bool dcp_writer_finish(struct dcp_writer *writer);
