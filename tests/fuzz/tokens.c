#include "tokens.h"

#include "base/shape.h"

#include <ctype.h>
#include <string.h>

static const struct {
    const char *opcodes;
    enum token_kind kind;
    size_t width;
    bool is_length; /* the operand counts the bytes after it */
} classes[] = {
    { "K", TOKEN_NUMBER, 1, false },
    { "M", TOKEN_NUMBER, 2, false },
    { "J", TOKEN_NUMBER, 4, false },
    { "G", TOKEN_CONSTANT, 8, false },
    { "\x8a", TOKEN_NUMBER, 1, true },
    { "\x8cU", TOKEN_TEXT, 1, true },
    { "XT", TOKEN_TEXT, 4, true },
    { "C", TOKEN_COMPOUND, 1, true },
    { "B", TOKEN_COMPOUND, 4, true },
    { "c", TOKEN_CLASS, 0, false },
    { "N\x88\x89", TOKEN_CONSTANT, 0, false },
    { "h", TOKEN_REFERENCE, 1, false },
    { "j", TOKEN_REFERENCE, 4, false },
    { ")QR]abestu}\x81\x85\x86\x87\x8f\x90\x91\x92\x93", TOKEN_COMPOUND, 0, false },
    { "(.01\x94", TOKEN_OTHER, 0, false },
    { "q\x80", TOKEN_OTHER, 1, false },
    { "r", TOKEN_OTHER, 4, false },
    { "\x95", TOKEN_OTHER, 8, false },
};

/* What is no opcode, such as the storages after a pickle, is one token to the end. */
static struct token next_opcode(struct cursor in)
{
    for (size_t i = 0; i < COUNT_OF(classes); i++) {
        size_t size = 1 + classes[i].width;
        if (!*in.next || !strchr(classes[i].opcodes, *in.next) || size > in.left)
            continue;
        uint64_t operand = little_endian(in.next + 1, classes[i].width);
        struct cursor content = { in.next + size,
                                  classes[i].is_length ? min_u64(operand, in.left - size) : 0 };
        for (int lines = classes[i].kind == TOKEN_CLASS ? 2 : 0; lines && size + content.left < in.left;)
            lines -= content.next[content.left++] == '\n';
        return (struct token){ classes[i].kind, { in.next, size + content.left }, content, (int32_t)operand };
    }
    return (struct token){ .bytes = in };
}

static struct token next_word(struct cursor in)
{
    struct token token = { .bytes = { in.next, 1 }, .content = { in.next, 0 } };
    const uint8_t *quote = *in.next == '"' ? memchr(in.next + 1, '"', in.left - 1) : NULL;
    size_t size = 0;
    if (quote) {
        size = (size_t)(quote - in.next) + 1;
        return (struct token){ TOKEN_TEXT, { in.next, size }, { in.next + 1, size - 2 }, 0 };
    }
    for (; size < min_u64(in.left, 18) && isdigit(in.next[size]); size++) {
        token.kind = TOKEN_NUMBER;
        token.number = token.number * 10 + in.next[size] - '0';
    }
    for (; token.kind != TOKEN_NUMBER && size < in.left && isalpha(in.next[size]); size++)
        token.kind = TOKEN_CONSTANT;
    token.bytes.left = max_u64(size, 1);
    return token;
}

static token_list cut(struct cursor in, struct token (*next)(struct cursor))
{
    token_list tokens = { 0 };
    while (in.left) {
        struct token token = next(in);
        REQUIRE(cursor_take(&in, token.bytes.left, &harness_error) &&
                vector_push(&lasting, &tokens, token, &harness_error));
    }
    return tokens;
}

token_list tokens_of_pickle(struct cursor in)
{
    return cut(in, next_opcode);
}

token_list tokens_of_text(struct cursor in)
{
    return cut(in, next_word);
}
