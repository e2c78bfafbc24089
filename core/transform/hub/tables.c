#include "transform/hub/tables.h"

#include "base/text.h"

#include <string.h>

/* A row leaves out the trailing fields that it has no use for. */
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

static const char *const releases[] = {
#include "transform/hub/releases.inc"
};

/* Both are sorted by name, then by release. */
static const struct model_class classes[] = {
#include "transform/hub/classes.inc"
};

static const struct rule_row rules[] = {
#include "transform/hub/rules.inc"
};

unsigned table_release_count(void)
{
    return COUNT_OF(releases);
}

const char *table_release_name(unsigned release)
{
    return releases[release];
}

static bool is_current(const struct model_class *row, unsigned release)
{
    const struct model_class *next = row + 1;
    return row->release <= release && (next == classes + COUNT_OF(classes) || next->release > release ||
                                       !text_equals(next->name, row->name));
}

const struct model_class *table_find_class(const char *name, unsigned release)
{
    for (const struct model_class *row = classes; row < classes + COUNT_OF(classes); row++)
        if (text_equals(row->name, name) && is_current(row, release))
            return row;
    return NULL;
}

const struct model_class *table_next_class(const struct model_class *previous, const char *model_type,
                                           unsigned release)
{
    for (const struct model_class *row = previous ? previous + 1 : classes; row < classes + COUNT_OF(classes);
         row++)
        if (text_equals(row->model_type, model_type) && is_current(row, release))
            return row;
    return NULL;
}

const struct rule_row *table_find_rules(const char *owner, unsigned release, size_t *count)
{
    const struct rule_row *first = NULL;
    *count = 0;
    for (const struct rule_row *row = rules; row < rules + COUNT_OF(rules); row++) {
        if (row->release > release || !text_equals(row->owner, owner))
            continue;
        first = first && first->release == row->release ? first : row;
        *count = (size_t)(row - first) + 1;
    }
    if (first && first->kind == RULE_SAME_AS)
        return table_find_rules(first->steps, first->release, count);
    return first && first->kind != RULE_NONE ? first : NULL;
}

bool list_has(const char *list, const char *word, size_t size)
{
    while (list && *list) {
        size_t item_size = strcspn(list, " ");
        if (item_size == size && memcmp(list, word, size) == 0)
            return true;
        list += item_size + (list[item_size] != '\0');
    }
    return false;
}

bool list_split(const char *list, char separator, text_list *words, struct arena *arena, struct error *error)
{
    for (bool is_last = false; !is_last;) {
        const char *end = strchrnul(list, separator);
        const char *word = arena_string(arena, list, (size_t)(end - list), error);
        if (!word || !vector_push(arena, words, word, error))
            return false;
        is_last = !*end;
        list = end + 1;
    }
    return true;
}
