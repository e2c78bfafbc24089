/* A pickle's opcodes, and stepping over them without building values. */
#pragma once

#include "base/cursor.h"

#include <string.h>

enum opcode {
    MARK = 0x28,
    EMPTY_TUPLE = 0x29,
    STOP = 0x2e,
    POP = 0x30,
    POP_MARK = 0x31,
    BINBYTES = 0x42,
    SHORT_BINBYTES = 0x43,
    BINFLOAT = 0x47,
    BININT = 0x4a,
    BININT1 = 0x4b,
    BININT2 = 0x4d,
    NONE = 0x4e,
    BINPERSID = 0x51,
    REDUCE = 0x52,
    BINSTRING = 0x54,
    SHORT_BINSTRING = 0x55,
    BINUNICODE = 0x58,
    EMPTY_LIST = 0x5d,
    APPEND = 0x61,
    BUILD = 0x62,
    GLOBAL = 0x63,
    APPENDS = 0x65,
    BINGET = 0x68,
    LONG_BINGET = 0x6a,
    BINPUT = 0x71,
    LONG_BINPUT = 0x72,
    SETITEM = 0x73,
    TUPLE = 0x74,
    SETITEMS = 0x75,
    EMPTY_DICT = 0x7d,
    PROTO = 0x80,
    NEWOBJ = 0x81,
    TUPLE1 = 0x85,
    TUPLE2 = 0x86,
    TUPLE3 = 0x87,
    NEWTRUE = 0x88,
    NEWFALSE = 0x89,
    LONG1 = 0x8a,
    LONG4 = 0x8b,
    SHORT_BINUNICODE = 0x8c,
    BINUNICODE8 = 0x8d,
    BINBYTES8 = 0x8e,
    EMPTY_SET = 0x8f,
    ADDITEMS = 0x90,
    FROZENSET = 0x91,
    NEWOBJ_EX = 0x92,
    STACK_GLOBAL = 0x93,
    MEMOIZE = 0x94,
    FRAME = 0x95,
    BYTEARRAY8 = 0x96,
};

/* The width of the little-endian number that follows an opcode. */
static const uint8_t operand_width[256] = {
    [PROTO] = 1,           [FRAME] = 8,      [BININT1] = 1,     [BININT2] = 2,    [BININT] = 4,
    [BINFLOAT] = 8,        [LONG1] = 1,      [LONG4] = 4,       [BINGET] = 1,     [LONG_BINGET] = 4,
    [SHORT_BINBYTES] = 1,  [BINBYTES] = 4,   [BINBYTES8] = 8,   [BYTEARRAY8] = 8, [SHORT_BINUNICODE] = 1,
    [SHORT_BINSTRING] = 1, [BINUNICODE] = 4, [BINUNICODE8] = 8, [BINSTRING] = 4,  [BINPUT] = 1,
    [LONG_BINPUT] = 4,
};

/* Whether the operand is the size of bytes that follow. */
static const bool has_payload[256] = {
    [LONG1] = true,       [LONG4] = true,           [SHORT_BINBYTES] = true,   [BINBYTES] = true,
    [BINBYTES8] = true,   [BYTEARRAY8] = true,      [SHORT_BINUNICODE] = true, [BINUNICODE] = true,
    [BINUNICODE8] = true, [SHORT_BINSTRING] = true, [BINSTRING] = true,
};

struct token {
    enum opcode opcode;
    uint64_t operand;
    struct cursor payload; /* for GLOBAL, its two lines */
};

static inline uint64_t token_line_size(struct cursor in)
{
    const uint8_t *end = memchr(in.next, '\n', in.left);
    return (end ? (uint64_t)(end - in.next) : in.left) + 1;
}

static inline bool token_take(struct cursor *in, struct token *token, struct error *error)
{
    uint64_t opcode;
    if (!cursor_integer(in, 1, &opcode, error) ||
        !cursor_integer(in, operand_width[opcode], &token->operand, error))
        return false;
    uint64_t size = has_payload[opcode] ? token->operand : 0;
    if (opcode == GLOBAL) {
        struct cursor rest = *in;
        if (!cursor_take(&rest, size = token_line_size(rest), error))
            return false;
        size += token_line_size(rest);
    }
    token->opcode = (enum opcode)opcode;
    token->payload = (struct cursor){ cursor_take(in, size, error), size };
    return token->payload.next != NULL;
}

static inline bool token_is_text(const struct token *token)
{
    return token->opcode == SHORT_BINUNICODE || token->opcode == BINUNICODE;
}

static inline bool token_is_integer(const struct token *token)
{
    return token->opcode == BININT1 || token->opcode == BININT2 || token->opcode == BININT ||
           token->opcode == LONG1;
}

/* Gives -1 unless it is an integer from 0 to INT64_MAX. */
static inline int64_t token_count(const struct token *token)
{
    size_t size = token->payload.left;
    if (token->opcode != LONG1)
        return token_is_integer(token) && token->operand <= INT32_MAX ? (int64_t)token->operand : -1;
    return size > 8 || (size && token->payload.next[size - 1] & 0x80)
               ? -1
               : (int64_t)little_endian(token->payload.next, size);
}
