/* Tests on NUL-terminated text. Where `text` is NULL, nothing matches. */
#pragma once

#include "base/arena.h"

#define TEXT_WORD_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_"

bool text_equals(const char *text, const char *other);
/* Returns what follows `prefix`, or NULL. */
const char *text_after(const char *text, const char *prefix);
bool text_ends_with(const char *text, const char *suffix);

/* Matches the whole text. In `pattern`, `*` is any run of characters, and each `#` is a decimal number,
 * stored in turn in `numbers` unless that is NULL. */
bool text_match(const char *text, const char *pattern, uint64_t *numbers);
/* `patterns` ends with NULL. */
bool text_match_any(const char *text, const char *const *patterns);

/* strtod, and "%.*g" into `out`, whatever locale the program that calls the library has set. */
double text_to_real(const char *text, char **end);
int text_from_real(char *out, size_t size, int digits, double real);
/* Whether two texts are equal but for the case of ASCII letters. */
bool text_equals_caseless(const char *text, const char *other);

bool text_is_utf8(const char *bytes, size_t size);
/* Replaces control characters and broken UTF-8 with `?`, for text that goes to a terminal or a log. */
void text_make_printable(char *text);

/* Appends `item` to a comma-separated list in `buffer`, for messages. What does not fit is left out. */
void text_append_item(char *buffer, size_t size, const char *item);
