/* Cuts a pickle into its opcodes, or text into its words, so that an edit can replace one whole. */
#pragma once

#include "harness.h"

enum token_kind {
    TOKEN_OTHER,
    TOKEN_NUMBER,
    TOKEN_TEXT,
    TOKEN_CLASS,
    TOKEN_CONSTANT,  /* None, True or False */
    TOKEN_REFERENCE, /* to the memo */
    TOKEN_COMPOUND,  /* finishes a container or a call */
};

struct token {
    enum token_kind kind;
    struct cursor bytes, content; /* the content is a text without its length or quotes */
    int64_t number;
};

typedef VECTOR(struct token) token_list;

/* The tokens cover the bytes, end to end. */
token_list tokens_of_pickle(struct cursor in);
token_list tokens_of_text(struct cursor in);
