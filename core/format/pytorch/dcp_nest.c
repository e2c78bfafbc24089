/* Nests DCP's entries as they were before saving. */
#include "format/pytorch/dcp.h"

#include "base/text.h"

static bool is_wanted_value(const struct dcp *dcp, const struct dcp_entry *entry)
{
    static const char *const steps[] = { "step",     "global_step",     "train_state.step",
                                         "app.step", "app.global_step", NULL };
    if (entry->is_tensor)
        return false;
    for (size_t i = 0; i < value_length(entry->path); i++)
        if (text_equals(value_text(value_at(entry->path, i)), "param_groups"))
            return true;
    return text_match_any(entry->key, steps) ||
           (dcp->loader->wants_state && text_ends_with(entry->key, ".step"));
}

static struct value *make_leaf(struct dcp *dcp, struct dcp_entry *entry)
{
    if (is_wanted_value(dcp, entry))
        return (struct value *)dcp_value(dcp, entry);
    struct value *leaf =
        value_new(entry->is_tensor ? VALUE_STAND_IN : VALUE_BYTES, &dcp->scratch, dcp->loader->error);
    if (leaf)
        leaf->external = entry;
    return leaf;
}

static bool put(struct dcp *dcp, struct value *dict, const char *key, struct value *item)
{
    struct error *error = dcp->loader->error;
    struct value *text = item ? value_new(VALUE_TEXT, &dcp->scratch, error) : NULL;
    if (text)
        text->text = key;
    return text && value_append(dict, text, &dcp->scratch, error) &&
           value_append(dict, item, &dcp->scratch, error);
}

static const char *path_part(struct dcp *dcp, const struct value *path, size_t index)
{
    const struct value *part = value_at(path, index);
    return value_text(part)
               ? value_text(part)
               : arena_format(&dcp->scratch, dcp->loader->error, "%" PRId64, value_integer(part, -1));
}

static bool nest_entry(struct dcp *dcp, struct map *dicts, struct value *dict, struct dcp_entry *entry)
{
    struct error *error = dcp->loader->error;
    size_t length = value_length(entry->path);
    if (length > MAX_PICKLE_NESTING)
        return error_set(error, ERROR_UNSUPPORTED, "%s: nests deeper than the limit of %d", dcp->folder->path,
                         MAX_PICKLE_NESTING);
    for (size_t i = 0; i + 1 < length; i++) {
        const char *part = path_part(dcp, entry->path, i);
        const char *address = part ? arena_format(&dcp->scratch, error, "%p %s", (void *)dict, part) : NULL;
        struct value *child = address ? map_get(dicts, address) : NULL;
        if (!child &&
            (!address || !put(dcp, dict, part, child = value_new(VALUE_DICT, &dcp->scratch, error)) ||
             !map_put(dicts, &dcp->scratch, address, child, error)))
            return false;
        dict = child;
    }
    const char *last = length ? path_part(dcp, entry->path, length - 1) : entry->key;
    return last && put(dcp, dict, last, make_leaf(dcp, entry));
}

const struct value *dcp_nest(struct dcp *dcp)
{
    struct map dicts = { 0 };
    struct value *root = value_new(VALUE_DICT, &dcp->scratch, dcp->loader->error);
    dcp_prefetch_values(dcp, is_wanted_value);
    vector_each (entry, &dcp->entries)
        if (!root || !nest_entry(dcp, &dicts, root, *entry))
            return NULL;
    return root;
}
