/* Most edits keep a pickle or a JSON text valid, so that the readers above the parser meet them. */
#include "plan.h"

#include "base/shape.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PICK(array) ((array)[below(COUNT_OF(array))])

static size_t below(size_t limit)
{
    return (size_t)random() % limit;
}

static void add(struct edit *edit, const void *bytes, size_t size)
{
    size = min_u64(size, sizeof edit->bytes - edit->size);
    memcpy(edit->bytes + edit->size, bytes, size);
    edit->size += size;
}

static void add_literal(struct edit *edit, const char *text)
{
    add(edit, text, strlen(text));
}

static struct part *choose_part(struct specimen *specimen, struct edit *edit)
{
    edit->file = (uint16_t)below(specimen->files.count);
    const struct specimen_file *file = specimen->files.items[edit->file];
    edit->part = file->parts.count > 1 && below(24) ? 1 + (uint32_t)below(file->parts.count - 1) : 0;
    return file->parts.items[edit->part];
}

/* Of the wanted kind if a few tries find one; TOKEN_OTHER asks for any value. */
static const struct token *choose_token(struct part *part, enum token_kind kind)
{
    const token_list *tokens = specimen_tokens(part);
    const struct token *token = NULL;
    for (int tries = 0; tries < 24 && (!token || (kind ? token->kind != kind : !token->kind)); tries++)
        token = &tokens->items[below(tokens->count)];
    return token;
}

static void add_number(struct edit *edit, const struct part *part, int64_t near)
{
    const int64_t power = INT64_C(1) << below(63);
    const int64_t choices[] = { 0,         1,        -1,        (int64_t)below(10), (int64_t)below(70),
                                near + 1,  near - 1, near * 2,  near / 2,           power,
                                power - 1, -power,   INT64_MAX, INT64_MIN,          (int64_t)MAX_ELEMENTS };
    int64_t number = PICK(choices);
    char text[24];
    if (part->is_pickle) {
        add_literal(edit, "\x8a\x08");
        add(edit, &number, sizeof number);
    } else {
        add(edit, text, (size_t)snprintf(text, sizeof text, "%" PRId64, number));
    }
}

/* Names hold numbers that readers act on: of a layer, an expert, a rank. */
static size_t renumber(uint8_t *text, size_t size, size_t most)
{
    static const char *const numbers[] = { "0",
                                           "1",
                                           "2",
                                           "3",
                                           "7",
                                           "00",
                                           "65535",
                                           "4000000",
                                           "4294967295",
                                           "9223372036854775807",
                                           "18446744073709551615" };
    const char *number = PICK(numbers);
    size_t length = strlen(number);
    for (size_t tries = size, at = below(size + 1); tries-- && size + length <= most; at++)
        if (text[at %= size] >= '0' && text[at] <= '9') {
            memmove(text + at + length, text + at + 1, size - at - 1);
            mempcpy(text + at, number, length);
            return size + length - 1;
        }
    return size;
}

static void add_text(struct edit *edit, const struct part *part, struct cursor original, bool changes)
{
    uint8_t text[100], size = (uint8_t)min_u64(original.left, sizeof text);
    if (size)
        memcpy(text, original.next, size);
    if (changes)
        size = (uint8_t)(below(3) ? LLVMFuzzerMutate : renumber)(text, size, sizeof text);
    add_literal(edit, part->is_pickle ? "\x8c" : "\"");
    add(edit, &size, part->is_pickle);
    add(edit, text, size);
    add_literal(edit, part->is_pickle ? "" : "\"");
}

static void add_any_value(struct edit *edit, struct part *part)
{
    static const char *const pickled[] = { "N",
                                           "\x88",
                                           "\x89",
                                           "]",
                                           "}",
                                           ")",
                                           "N\x85",
                                           "K\1\x85",
                                           "]]a",
                                           "}NNs",
                                           "G\x7f\xf8\1\1\1\1\1\1",
                                           "G\x7f\xe1\1\1\1\1\1\1",
                                           "C\1a" };
    static const char *const spelled[] = { "null", "true",      "false",   "[]",     "{}",
                                           "\"\"", "[1]",       "[[]]",    "NaN",    "1e308",
                                           "0.5",  "{\"a\":1}", "[\"a\"]", "\".*\"", "" };
    const struct token *other = choose_token(part, TOKEN_OTHER);
    uint32_t memo_index = (uint32_t)below(1 + part->tokens.count / 4);
    if (below(2)) {
        add_literal(edit, part->is_pickle ? PICK(pickled) : PICK(spelled));
    } else if (part->is_pickle && (other->kind == TOKEN_COMPOUND || !below(3))) {
        add_literal(edit, "j");
        add(edit, &memo_index, sizeof memo_index);
    } else {
        add(edit, other->bytes.next, other->bytes.left);
    }
}

static void replace_in_kind(struct edit *edit, struct part *part, const struct token *token,
                            struct specimen *donor)
{
    struct part *lender = below(2) ? part : choose_part(donor, &(struct edit){ 0 });
    const struct token *other = choose_token(lender, token->kind);
    if (token->kind == TOKEN_NUMBER && below(4))
        add_number(edit, part, token->number);
    else if (token->kind == TOKEN_TEXT && below(2))
        add_text(edit, part, token->content, true);
    else if (token->kind == TOKEN_TEXT)
        add_text(edit, part, other->content, false);
    else if (lender->is_pickle == part->is_pickle)
        add(edit, other->bytes.next, other->bytes.left);
    else
        add_any_value(edit, part);
}

/* In a pickle, replaces the value that the token ends, drops it, or puts another after it. */
static void restructure(struct edit *edit, struct part *part, const struct token *token)
{
    size_t way = below(6);
    if (part->is_pickle || !way)
        add(edit, token->bytes.next, token->bytes.left);
    add_literal(edit, part->is_pickle ? (way ? "0" : "") : (way ? "" : ","));
    if (way != 1)
        add_any_value(edit, part);
}

static void invent_damage(struct edit *edit, const struct specimen_file *file)
{
    static const uint8_t kinds[] = { EDIT_OVERWRITE, EDIT_OVERWRITE, EDIT_OVERWRITE, EDIT_TRUNCATE,
                                     EDIT_COPY };
    size_t size = file->original.left + 1, near_end = below(min_u64(size, 512));
    const size_t places[] = { below(size), near_end, size - 1 - near_end };
    edit->kind = PICK(kinds);
    edit->position = (uint32_t)PICK(places);
    add(edit, file->original.next + edit->position, min_u64(8, size - 1 - edit->position));
    edit->size = (uint8_t)LLVMFuzzerMutate(edit->bytes, edit->size, 8);
}

static void invent(struct edit *edit, bool keeps_place, struct specimen *specimen, struct specimen *donor)
{
    static const enum token_kind kinds[] = { TOKEN_OTHER, TOKEN_OTHER, TOKEN_NUMBER, TOKEN_TEXT };
    struct edit before = *edit;
    *edit = (struct edit){ .kind = (uint8_t)below(EDIT_TOKEN_EVERYWHERE + 1) };
    struct part *part = choose_part(specimen, edit);
    const struct token *token = choose_token(part, PICK(kinds));
    if (keeps_place) {
        const struct specimen_file *file = specimen->files.items[before.file % specimen->files.count];
        *edit = (struct edit){ edit->kind, 0, before.file, before.part, 0, { 0 } };
        part = file->parts.items[before.part % file->parts.count];
        size_t count = specimen_tokens(part)->count, step = below(2) ? 0 : below(17) + 8 * count - 8;
        token = &part->tokens.items[(before.position + step) % count];
    } else if (!below(12)) {
        invent_damage(edit, specimen->files.items[edit->file]);
        return;
    }
    edit->position = (uint32_t)(token - part->tokens.items);
    if (token->kind == TOKEN_COMPOUND && edit->kind == EDIT_TOKEN_EVERYWHERE)
        edit->kind = EDIT_TOKEN_IN_EACH_RANK;
    if (token->kind == TOKEN_COMPOUND || !below(4))
        restructure(edit, part, token);
    else
        replace_in_kind(edit, part, token, donor);
}

size_t plan_mutate(struct plan *plan, size_t count, struct specimen *specimen, struct specimen *donor)
{
    size_t way = below(16);
    struct edit *some = &plan->edits[count ? below(count) : 0];
    if (way == 0) {
        PICK(plan->options) = (uint8_t)random();
    } else if (count && (way < 4 || count == MOST_EDITS)) {
        *some = plan->edits[--count];
    } else if (count && way < 10) {
        invent(some, way < 6, specimen, donor);
    } else {
        plan->edits[count] = *some;
        invent(&plan->edits[count], count && way == 10, specimen, donor);
        count++;
    }
    return count;
}
