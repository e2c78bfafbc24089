#include "base/text.h"

#include <ctype.h>
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

bool text_equals(const char *text, const char *other)
{
    return text && other && strcmp(text, other) == 0;
}

const char *text_after(const char *text, const char *prefix)
{
    size_t size = strlen(prefix);
    return text && strncmp(text, prefix, size) == 0 ? text + size : NULL;
}

bool text_ends_with(const char *text, const char *suffix)
{
    size_t size = text ? strlen(text) : 0, suffix_size = strlen(suffix);
    return text && size >= suffix_size && strcmp(text + size - suffix_size, suffix) == 0;
}

bool text_match(const char *text, const char *pattern, uint64_t *numbers)
{
    const char *star = NULL, *star_text = NULL;
    size_t found = 0, star_found = 0;
    while (text) {
        if (*pattern == '*') {
            star = ++pattern;
            star_text = text;
            star_found = found;
        } else if (*pattern == '#' && isdigit((unsigned char)*text)) {
            char *end;
            uint64_t number = strtoull(text, &end, 10);
            if (numbers)
                numbers[found++] = number;
            text = end;
            pattern++;
        } else if (*pattern == *text && *pattern != '#') {
            if (!*pattern++)
                return true;
            text++;
        } else if (star && *star_text) {
            text = ++star_text;
            pattern = star;
            found = star_found;
        } else {
            break;
        }
    }
    return false;
}

bool text_match_any(const char *text, const char *const *patterns)
{
    for (; *patterns; patterns++)
        if (text_match(text, *patterns, NULL))
            return true;
    return false;
}

/* glibc and musl give the C locale without allocating. */
static locale_t plain_locale(void)
{
    return newlocale(LC_ALL_MASK, "C", NULL);
}

double text_to_real(const char *text, char **end)
{
    return strtod_l(text, end, plain_locale());
}

int text_from_real(char *out, size_t size, int digits, double real)
{
    locale_t callers = uselocale(plain_locale());
    int written = snprintf(out, size, "%.*g", digits, real);
    uselocale(callers);
    return written;
}

bool text_equals_caseless(const char *text, const char *other)
{
    return strcasecmp_l(text, other, plain_locale()) == 0;
}

/* Returns the length of the character at `bytes`, or 0 if it is malformed. */
static size_t decode_utf8(const unsigned char *bytes, size_t left, uint32_t *code)
{
    static const uint32_t smallest[] = { 0, 0, 0x80, 0x800, 0x10000 };
    *code = bytes[0];
    if (*code < 0x80)
        return 1;
    size_t size = *code >= 0xF8 ? 0 : *code >= 0xF0 ? 4 : *code >= 0xE0 ? 3 : *code >= 0xC0 ? 2 : 0;
    if (!size || size > left)
        return 0;
    *code &= 0x7FU >> size;
    for (size_t i = 1; i < size; i++) {
        if ((bytes[i] & 0xC0) != 0x80)
            return 0;
        *code = *code << 6 | (bytes[i] & 0x3FU);
    }
    bool is_surrogate = *code >= 0xD800 && *code < 0xE000;
    return *code < smallest[size] || *code > 0x10FFFF || is_surrogate ? 0 : size;
}

bool text_is_utf8(const char *bytes, size_t size)
{
    uint32_t code;
    for (size_t at = 0, step; at < size; at += step)
        if (!(step = decode_utf8((const unsigned char *)bytes + at, size - at, &code)))
            return false;
    return true;
}

void text_make_printable(char *text)
{
    for (size_t left = strlen(text); left;) {
        uint32_t code;
        size_t step = decode_utf8((const unsigned char *)text, left, &code);
        if (!step || code < 0x20 || (code >= 0x7F && code < 0xA0)) {
            *text = '?';
            step = 1;
        }
        text += step;
        left -= step;
    }
}

void text_append_item(char *buffer, size_t size, const char *item)
{
    static const char more[] = ", ...";
    size_t used = strlen(buffer);
    if (text_ends_with(buffer, more))
        return;
    if (used + strlen(item) + 2 + sizeof more <= size)
        snprintf(buffer + used, size - used, "%s%s", used ? ", " : "", item);
    else
        snprintf(buffer + used, size - used, "%s", more);
}
