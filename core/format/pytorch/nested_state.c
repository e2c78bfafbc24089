#include "format/pytorch/nested_state.h"

#include "base/text.h"
#include "container/torch_tensor.h"
#include "format/state_dict.h"

#include <string.h>

enum {
    MAX_DEPTH = 8,
    MAX_DICTS = 100000,
    MAX_KEY_BYTES = 4096,
    MAX_SEARCHED_KEYS = 64,
    NAME_BYTES_PER_STEP = 8
};

enum likelihood { LOOSE_TENSORS, AVERAGED_COPY, STATE_DICT, TRAINED_MODEL };

struct candidate {
    const char *key;
    const struct value *dict;
    enum likelihood likelihood;
};

struct search {
    struct arena *scratch;
    struct error *error;
    size_t steps_left; /* shared values can make a small pickle an endless tree */
    VECTOR(struct candidate) candidates;
};

static bool is_tensor(const struct value *value)
{
    return value->kind == VALUE_STAND_IN || torch_is_tensor(value);
}

static bool is_training_state(const char *key, const struct value *dict)
{
    static const char *const keys[] = { "optim*", "*_optim",          "*_optimizer*", "*scheduler*",
                                        "*rng*",  "*loader*",         "*scaler*",     "callbacks",
                                        "loops",  "hyper_parameters", "train_state",  NULL };
    return text_match_any(key, keys) || value_get(dict, "param_groups");
}

static const char *join_key(struct search *search, const char *path, const char *key)
{
    if (strlen(path) + strlen(key) > MAX_KEY_BYTES)
        return error_null(search->error, ERROR_UNSUPPORTED, "has a key of more than %d bytes", MAX_KEY_BYTES);
    return *path ? arena_format(search->scratch, search->error, "%s.%s", path, key) : key;
}

static bool spend(struct search *search, size_t cost)
{
    if (cost > search->steps_left)
        return error_set(search->error, ERROR_UNSUPPORTED, "has more than the limit of %d tensors and keys",
                         MAX_TENSORS);
    search->steps_left -= cost;
    return true;
}

static bool enter(struct search *search, const struct value *dict)
{
    return spend(search, MAX_TENSORS / MAX_DICTS + value_pairs(dict));
}

static enum likelihood judge(const char *path, bool has_dotted_names)
{
    static const char *const averaged[] = { "ema*", "*.ema*", "*_ema*", "swa*", "*.swa*", "*average*", NULL };
    static const char *const trained[] = {
        "model", "module", "state_dict", "model_state", "model_state_dict", "net", "weights", NULL
    };
    const char *dot = strrchr(path, '.');
    if (text_match_any(path, averaged))
        return AVERAGED_COPY;
    if (text_match_any(dot ? dot + 1 : path, trained) || (!*path && has_dotted_names))
        return TRAINED_MODEL;
    return has_dotted_names || !*path ? STATE_DICT : LOOSE_TENSORS;
}

static bool collect(struct search *search, const struct value *dict, const char *path, unsigned depth)
{
    bool has_tensors = false, has_dotted_names = false, has_model_below = false;
    size_t before = search->candidates.count;
    if (!enter(search, dict))
        return false;
    for (size_t i = 0; i < value_pairs(dict); i++) {
        const char *key = value_text(value_key(dict, i));
        const struct value *item = value_item(dict, i);
        if (key && is_tensor(item)) {
            has_tensors = true;
            has_dotted_names |= strchr(key, '.') != NULL;
        } else if (key && value_is_dict(item) && depth < MAX_DEPTH) {
            /* A cycle repeats its keys without end, and each is matched and copied. */
            if (!spend(search, strlen(path) + strlen(key)) ||
                (!is_training_state(key, item) &&
                 !((key = join_key(search, path, key)) && collect(search, item, key, depth + 1))))
                return false;
        }
    }
    for (size_t i = before; i < search->candidates.count; i++)
        has_model_below |= search->candidates.items[i].likelihood == TRAINED_MODEL;

    struct candidate candidate = { path, dict, judge(path, has_dotted_names) };
    bool is_nested_model = *path && candidate.likelihood == TRAINED_MODEL &&
                           search->candidates.count > before && !has_model_below;
    if (is_nested_model)
        search->candidates.count = before;
    return !(has_tensors || is_nested_model) ||
           vector_push(search->scratch, &search->candidates, candidate, search->error);
}

/* At the top level, a nested dict is the training's state and no part of the model. */
static bool flatten(struct search *search, const struct value *dict, const char *path, unsigned levels,
                    struct found_model *model)
{
    if (!enter(search, dict))
        return false;
    for (size_t i = 0; i < value_pairs(dict); i++) {
        const char *key = value_text(value_key(dict, i));
        struct state_entry entry = { .value = value_item(dict, i) };
        bool is_nested = value_is_dict(entry.value) && key && !strstr(key, "_extra_state");
        if (!levels && !is_tensor(entry.value) && !(key && strchr(key, '.')))
            continue;
        if (*path && key && !spend(search, (strlen(path) + strlen(key)) / NAME_BYTES_PER_STEP))
            return false;
        if (!(entry.name = name_unwrap(key, search->scratch, search->error)) ||
            !(entry.name = join_key(search, path, entry.name)))
            return false;
        if (!(is_nested && levels > 1 ? flatten(search, entry.value, entry.name, levels - 1, model)
                                      : vector_push(search->scratch, &model->entries, entry, search->error)))
            return false;
    }
    return true;
}

static const char *display(const char *key)
{
    return *key ? key : ".";
}

static const struct candidate *choose(struct search *search, const char *key)
{
    const struct candidate *best = NULL;
    bool is_clear = false;
    vector_each (candidate, &search->candidates) {
        if (key ? text_equals(display(candidate->key), key)
                : !best || candidate->likelihood > best->likelihood) {
            best = candidate;
            is_clear = true;
        } else if (!key && candidate->likelihood == best->likelihood) {
            is_clear = false;
        }
    }
    return is_clear ? best : NULL;
}

bool nested_find_model(struct loader *loader, const struct value *root, struct arena *scratch,
                       struct found_model *model)
{
    struct search search = { .scratch = scratch,
                             .error = loader->error,
                             .steps_left = 4 * (size_t)MAX_TENSORS };
    *model = (struct found_model){ 0 };
    if (!value_get(root, "param_groups") && !collect(&search, root, "", 0))
        return false;
    if (!search.candidates.count) {
        error_set(loader->error, ERROR_UNSUPPORTED, "holds no model's state_dict");
        return error_hint(loader->error,
                          "Name the checkpoint's own folder, or the file that holds the weights.");
    }
    const struct candidate *chosen = choose(&search, loader->key);
    vector_each (candidate, &search.candidates)
        if (candidate != chosen && (!chosen || (*candidate->key && candidate->likelihood != LOOSE_TENSORS)))
            text_append_item(model->others, sizeof model->others, display(candidate->key));
    if (!chosen) {
        if (loader->key)
            error_set(loader->error, ERROR_UNSUPPORTED, "has no model under the key %s", loader->key);
        else
            error_set(loader->error, ERROR_UNSUPPORTED,
                      "holds several models, and does not say which was trained");
        return error_hint(loader->error, "Pick one with --key: %s", model->others);
    }
    loader->has_used_key = true;
    model->dict = chosen->dict;
    return flatten(&search, chosen->dict, "", *chosen->key ? MAX_DEPTH : 0, model);
}

bool nested_note_others(struct loader *loader, const struct found_model *model)
{
    return !*model->others || loader->key ||
           catalog_note(loader->catalog,
                        arena_format(loader->arena, loader->error,
                                     "It also holds %s; --key picks another model.", model->others),
                        loader->error);
}

static const struct value *find_optimizer(const struct value *dict, unsigned levels)
{
    if (value_get(dict, "param_groups"))
        return dict;
    for (size_t i = 0; levels && i < value_pairs(dict) && i < MAX_SEARCHED_KEYS; i++) {
        /* From the end too, since a model may fill the top level. */
        const struct value *found = find_optimizer(value_item(dict, i), levels - 1);
        found = found ? found : find_optimizer(value_item(dict, value_pairs(dict) - 1 - i), levels - 1);
        if (found)
            return found;
    }
    return NULL;
}

const struct value *nested_find_optimizer(const struct value *root)
{
    return find_optimizer(root, 2);
}

int64_t nested_find_step(const struct value *root)
{
    const struct value *holders[] = { root, value_get(root, "train_state"), value_get(root, "app") };
    double step;
    for (size_t i = 0; i < COUNT_OF(holders); i++)
        if ((torch_number(value_get(holders[i], "global_step"), &step) ||
             torch_number(value_get(holders[i], "step"), &step)) &&
            step_from_number(step) != NO_STEP)
            return step_from_number(step);
    return NO_STEP;
}
