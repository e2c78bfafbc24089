/* Each layer's rank and alpha. The keys of rank_pattern and alpha_pattern are regular expressions from an
 * untrusted file, so all the matching for one adapter shares a budget of steps. */
#include "transform/adapter/adapter.h"

#include "base/text.h"
#include "container/json.h"

#include <math.h>
#include <string.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

enum { MAX_PATTERN_BYTES = 4096, MAX_MATCH_HEAP_KIB = 8 << 10 };
/* Each key earns steps for each layer that it is tried on, so that a few cannot spend what many need. */
enum { FIRST_STEPS = 10000000, STEPS_PER_TRY = 256, MOST_EARNED_STEPS = 200000000 };

struct key_matcher {
    pcre2_match_context *limits;
    pcre2_match_data *data;
    pcre2_code *code; /* of the key in hand, or NULL if that is only a path */
    int64_t steps_left, steps_to_earn;
};

static void key_matcher_destroy(const struct key_matcher *matcher)
{
    pcre2_code_free(matcher->code);
    pcre2_match_data_free(matcher->data);
    pcre2_match_context_free(matcher->limits);
}

static int count_step(pcre2_callout_block *block, void *context)
{
    (void)block;
    return --((struct key_matcher *)context)->steps_left < 0 ? PCRE2_ERROR_MATCHLIMIT : 0;
}

static bool key_matcher_init(struct key_matcher *matcher, struct error *error)
{
    *matcher = (struct key_matcher){ pcre2_match_context_create(NULL), pcre2_match_data_create(1, NULL), NULL,
                                     FIRST_STEPS, MOST_EARNED_STEPS };
    if (!matcher->limits || !matcher->data)
        return error_no_memory(error);
    pcre2_set_heap_limit(matcher->limits, MAX_MATCH_HEAP_KIB);
    pcre2_set_callout(matcher->limits, count_step, matcher);
    return true;
}

/* Python reads these otherwise than PCRE2 does, or not at all. */
static bool differs_in_python(const char *key)
{
    return strstr(key, "{,") || strstr(key, "[:") || strstr(key, "(*") || strstr(key, "\\Q");
}

static bool key_matcher_use(struct key_matcher *matcher, const char *key, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };

    pcre2_code_free(matcher->code);
    matcher->code = NULL;
    if (strlen(key) > MAX_PATTERN_BYTES)
        return error_set(error, ERROR_UNSUPPORTED, "is longer than %d bytes", MAX_PATTERN_BYTES);
    if (!key[strspn(key, TEXT_WORD_CHARACTERS ".")])
        return true;
    const char *pattern = arena_format(&scratch, error, "(.*\\.)?(%s)$", key);
    int reason = 0;
    PCRE2_SIZE offset;
    if (pattern && !differs_in_python(key))
        matcher->code =
            pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED,
                          PCRE2_ANCHORED | PCRE2_AUTO_CALLOUT | PCRE2_UTF, &reason, &offset, NULL);
    if (!matcher->code)
        return reason == PCRE2_ERROR_HEAP_FAILED
                   ? error_no_memory(error)
                   : error_set(error, ERROR_UNSUPPORTED, "is not a regular expression that ckptfs reads");
    size_t code_bytes = 0; /* a counted repeat is compiled as that many copies */
    pcre2_pattern_info(matcher->code, PCRE2_INFO_SIZE, &code_bytes);
    matcher->steps_left -= (int64_t)code_bytes;
    return true;
}

/* EVA writes a key for every layer, and those need no engine: a dot is any character. */
static bool ends_with_path(const char *path, const char *key)
{
    size_t size = strlen(key), path_size = strlen(path);
    if (size > path_size || (size < path_size && path[path_size - size - 1] != '.'))
        return false;
    for (path += path_size - size; *key; key++, path++)
        if (*key != '.' && *key != *path)
            return false;
    return true;
}

static bool key_matcher_test(struct key_matcher *matcher, const char *key, const char *path, bool *matches,
                             struct error *error)
{
    int result = ends_with_path(path, key) ? 0 : PCRE2_ERROR_NOMATCH;
    if (matcher->code)
        result = pcre2_match(matcher->code, (PCRE2_SPTR)path, PCRE2_ZERO_TERMINATED, 0, 0, matcher->data,
                             matcher->limits);
    if (result == PCRE2_ERROR_NOMEMORY)
        return error_no_memory(error);
    *matches = result >= 0;
    if ((matcher->steps_to_earn -= STEPS_PER_TRY) >= 0)
        matcher->steps_left += STEPS_PER_TRY;
    return (--matcher->steps_left >= 0 && result >= PCRE2_ERROR_NOMATCH) ||
           error_set(error, ERROR_UNSUPPORTED, "takes too long to match");
}

/* The keys of one table that match a layer. PEFT took the first, but sorts them as it saves. */
struct matches {
    const cJSON *first;
    const cJSON *rival; /* a later one with another value */
    bool has_own_rank;  /* one has the rank of the layer's tensors as its value */
};

static void add_match(struct matches *matches, const cJSON *entry, const struct lora *lora)
{
    if (!matches->first)
        matches->first = entry;
    else if (json_real(entry, NAN) != json_real(matches->first, NAN))
        matches->rival = entry;
    matches->has_own_rank |= json_integer(entry, -1) == (int64_t)lora->down->values->shape.dims[0];
}

static const struct matches *look_up(struct key_matcher *matcher, const cJSON *table, const lora_list *loras,
                                     const text_list *paths, struct arena *arena, struct error *error)
{
    struct matches *found = arena_array(arena, paths->count, sizeof *found, error);
    const cJSON *entry;
    table = found && cJSON_IsObject(table) ? table : NULL;
    cJSON_ArrayForEach (entry, table) {
        bool is_good = key_matcher_use(matcher, entry->string, error), matches = false;
        for (size_t i = 0; is_good && i < paths->count; i++)
            if ((is_good = key_matcher_test(matcher, entry->string, paths->items[i], &matches, error)) &&
                matches)
                add_match(&found[i], entry, loras->items[i]);
        if (!is_good) {
            error_prefix(error, "%s: %.100s", table->string, entry->string);
            return NULL;
        }
    }
    return found;
}

static bool list_paths(const struct adapter *adapter, const lora_list *loras, text_list *paths,
                       struct arena *arena, struct error *error)
{
    vector_each (lora, loras) {
        const char *inner = text_after((*lora)->module, adapter->prefix);
        if (!inner || !*inner)
            return adapter_refuse(error, "%s lies outside the model that has the other adapters",
                                  (*lora)->down->name);
        const char *path = arena_string(arena, inner, strlen(inner) - 1, error);
        if (!path || !vector_push(arena, paths, path, error))
            return false;
    }
    return true;
}

static bool check_tensors(const cJSON *settings, const struct lora *lora, const struct matches *ranks,
                          struct error *error)
{
    uint64_t rank = lora->down->values->shape.dims[0];
    int64_t stated = json_integer(ranks->first ? ranks->first : json_get(settings, "r"), (int64_t)rank);
    bool is_dora = cJSON_IsTrue(json_get(settings, "use_dora"));
    if (stated != (int64_t)rank && !ranks->has_own_rank)
        return error_set(error, ERROR_UNSUPPORTED, "gives rank %" PRId64 " to %s, which has rank %" PRIu64,
                         stated, lora->down->name, rank);
    return is_dora == (lora->magnitudes != NULL) ||
           error_set(error, ERROR_UNSUPPORTED, "use_dora is %s, but %slora_magnitude_vector is %s",
                     is_dora ? "true" : "false", lora->module, is_dora ? "missing" : "there");
}

static bool find_scale(const struct adapter *adapter, const struct lora *lora, const struct matches *alphas,
                       float *scale, struct error *error)
{
    const cJSON *settings = adapter->settings;
    if (alphas->rival && !adapter->is_order_given)
        return error_set(error, ERROR_UNSUPPORTED,
                         "the keys %.100s and %.100s of alpha_pattern both match %s, and "
                         "PEFT does not save which of them came first",
                         alphas->first->string, alphas->rival->string, lora->down->name);
    double alpha = json_real(alphas->first ? alphas->first : json_get(settings, "lora_alpha"), NAN);
    double rank = (double)lora->down->values->shape.dims[0];
    *scale = (float)(alpha / (cJSON_IsTrue(json_get(settings, "use_rslora")) ? sqrt(rank) : rank));
    return isfinite(*scale) ||
           error_set(error, ERROR_UNSUPPORTED, "gives no usable alpha to %s", lora->down->name);
}

bool adapter_find_scales(const struct adapter *adapter, const lora_list *loras, float *scales,
                         struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    CLEANUP(key_matcher_destroy) struct key_matcher matcher = { 0 };
    text_list paths = { 0 };
    const cJSON *settings = adapter->settings;
    if (!key_matcher_init(&matcher, error) || !list_paths(adapter, loras, &paths, &scratch, error))
        return false;
    const struct matches *ranks =
        look_up(&matcher, json_get(settings, "rank_pattern"), loras, &paths, &scratch, error);
    const struct matches *alphas =
        ranks ? look_up(&matcher, json_get(settings, "alpha_pattern"), loras, &paths, &scratch, error) : NULL;
    bool is_good = alphas != NULL;
    for (size_t i = 0; is_good && i < loras->count; i++)
        is_good = check_tensors(settings, loras->items[i], &ranks[i], error) &&
                  find_scale(adapter, loras->items[i], &alphas[i], &scales[i], error);
    return is_good ||
           error_prefix(error, "%s", adapter->origin ? adapter->origin : "the adapter's settings") ||
           error_hint(error, "Give --adapter-config the settings that it was trained with, with any patterns "
                             "in their order.");
}
