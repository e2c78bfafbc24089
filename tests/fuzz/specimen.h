/* A case from tests/cases, taken apart so that what is inside its containers can be edited, and put together
 * again with right lengths, offsets and checksums. */
#pragma once

#include "tokens.h"

/* A pickle, a text, or a file's name. */
struct part {
    bool is_pickle;
    struct cursor original, edited;
    token_list tokens; /* empty until specimen_tokens is asked */
};

struct member {
    const char *name;
    struct cursor content;
    struct part *part; /* for the pickle */
};

struct archive {
    struct cursor original;
    VECTOR(struct member) members;
};

struct specimen_file {
    enum { FILE_OPAQUE, FILE_PLAIN, FILE_SAFETENSORS, FILE_ZIP, FILE_PACKED_ZIPS } kind;
    const char *folder; /* below the case's */
    struct cursor original;
    struct part name;
    VECTOR(struct part *) parts; /* starting with the name */
    VECTOR(struct archive) archives;
};

struct specimen {
    const char *name;
    VECTOR(struct specimen_file *) files;
};

text_list specimen_names(void);
/* Takes the files of the case's checkpoint/ and base/. */
struct specimen *specimen_load(const char *name);
const token_list *specimen_tokens(struct part *part);

/* The file with its parts as edited. Valid until the next call. */
struct cursor specimen_assemble(const struct specimen_file *file);
/* With no checksums, as torch can save, so that changing its bytes does not end the parse. */
struct cursor specimen_unchecked_zip(const struct archive *archive);
