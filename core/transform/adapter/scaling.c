/* Each layer's rank and alpha. The keys of rank_pattern and alpha_pattern are regular expressions from an
 * untrusted file, so all the matching for one adapter shares a budget of steps. */
#include "transform/adapter/adapter.h"

#include "base/text.h"
#include "container/json.h"

#include <math.h>
#include <string.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

enum { MAX_PATTERN_BYTES = 4096, MAX_MATCH_HEAP_KIB = 8 << 10, MAX_STEPS = 200000000 };

struct matcher {
    pcre2_match_context *limits;
    pcre2_match_data *data;
    pcre2_code *code; /* of the key in hand, or NULL if that is only a path */
    int64_t steps_left;
};

static void matcher_destroy(const struct matcher *matcher)
{
    pcre2_code_free(matcher->code);
    pcre2_match_data_free(matcher->data);
    pcre2_match_context_free(matcher->limits);
}

static int count_step(pcre2_callout_block *block, void *context)
{
    (void)block;
    return --((struct matcher *)context)->steps_left < 0 ? PCRE2_ERROR_MATCHLIMIT : 0;
}

static bool matcher_init(struct matcher *matcher, struct error *error)
{
    *matcher = (struct matcher){ pcre2_match_context_create(NULL), pcre2_match_data_create(1, NULL), NULL,
                                 MAX_STEPS };
    if (!matcher->limits || !matcher->data)
        return error_set(error, ERROR_SYSTEM, "out of memory");
    pcre2_set_heap_limit(matcher->limits, MAX_MATCH_HEAP_KIB);
    pcre2_set_callout(matcher->limits, count_step, matcher);
    return true;
}

/* Python reads these otherwise than PCRE2 does, or not at all. */
static bool differs_in_python(const char *key)
{
    return strstr(key, "{,") || strstr(key, "[:") || strstr(key, "(*") || strstr(key, "\\Q");
}

static bool matcher_use(struct matcher *matcher, const char *key, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    static const char path_characters[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_.";
    pcre2_code_free(matcher->code);
    matcher->code = NULL;
    if (strlen(key) > MAX_PATTERN_BYTES)
        return error_set(error, ERROR_UNSUPPORTED, "is longer than %d bytes", MAX_PATTERN_BYTES);
    if (!key[strspn(key, path_characters)])
        return true;
    const char *pattern = arena_format(&scratch, error, "(.*\\.)?(%s)$", key);
    int reason;
    PCRE2_SIZE offset;
    if (pattern && !differs_in_python(key))
        matcher->code =
            pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED,
                          PCRE2_ANCHORED | PCRE2_AUTO_CALLOUT | PCRE2_UTF, &reason, &offset, NULL);
    return matcher->code ||
           error_set(error, ERROR_UNSUPPORTED, "is not a regular expression that ckptfs reads");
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

static bool matcher_test(struct matcher *matcher, const char *key, const char *path, bool *matches,
                         struct error *error)
{
    int result = ends_with_path(path, key) ? 0 : PCRE2_ERROR_NOMATCH;
    if (matcher->code)
        result = pcre2_match(matcher->code, (PCRE2_SPTR)path, PCRE2_ZERO_TERMINATED, 0, 0, matcher->data,
                             matcher->limits);
    *matches = result >= 0;
    return (--matcher->steps_left >= 0 && result >= PCRE2_ERROR_NOMATCH) ||
           error_set(error, ERROR_UNSUPPORTED, "takes too long to match");
}

/* Gives each path the value of the first key that it matches, or else the common setting. */
static bool look_up(struct matcher *matcher, const cJSON *settings, const char *common, const char *patterns,
                    const text_list *paths, const cJSON **values, struct error *error)
{
    const cJSON *entry, *table = json_get(settings, patterns), *otherwise = json_get(settings, common);
    for (size_t i = 0; i < paths->count; i++)
        values[i] = otherwise;
    table = cJSON_IsObject(table) ? table : NULL;
    cJSON_ArrayForEach (entry, table) {
        bool is_good = matcher_use(matcher, entry->string, error), matches = false;
        for (size_t i = 0; is_good && i < paths->count; i++) {
            is_good = matcher_test(matcher, entry->string, paths->items[i], &matches, error);
            values[i] = matches && values[i] == otherwise ? entry : values[i];
        }
        if (!is_good)
            return error_prefix(error, "%s: %.100s", patterns, entry->string);
    }
    return true;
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

static bool find_scale(const cJSON *settings, const struct lora *lora, const cJSON *stated_rank,
                       const cJSON *alpha, float *scale, struct error *error)
{
    uint64_t rank = lora->down->values->shape.dims[0];
    bool is_dora = cJSON_IsTrue(json_get(settings, "use_dora"));
    bool is_rank_stabilized = cJSON_IsTrue(json_get(settings, "use_rslora"));
    if (stated_rank && json_integer(stated_rank, -1) != (int64_t)rank)
        return error_set(error, ERROR_UNSUPPORTED, "gives rank %" PRId64 " to %s, which has rank %" PRIu64,
                         json_integer(stated_rank, -1), lora->down->name, rank);
    if (is_dora != (lora->magnitudes != NULL))
        return error_set(error, ERROR_UNSUPPORTED, "use_dora is %s, but %slora_magnitude_vector is %s",
                         is_dora ? "true" : "false", lora->module, is_dora ? "missing" : "there");
    *scale = (float)(json_real(alpha, NAN) / (is_rank_stabilized ? sqrt((double)rank) : (double)rank));
    return isfinite(*scale) ||
           error_set(error, ERROR_UNSUPPORTED, "gives no usable alpha to %s", lora->down->name);
}

bool adapter_find_scales(const struct adapter *adapter, const lora_list *loras, float *scales,
                         struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    CLEANUP(matcher_destroy) struct matcher matcher = { 0 };
    text_list paths = { 0 };
    const cJSON *settings = adapter->settings;
    const cJSON **ranks = arena_array(&scratch, loras->count, sizeof *ranks, error);
    const cJSON **alphas = arena_array(&scratch, loras->count, sizeof *alphas, error);
    if (!ranks || !alphas || !matcher_init(&matcher, error) ||
        !list_paths(adapter, loras, &paths, &scratch, error))
        return false;
    bool is_good = look_up(&matcher, settings, "r", "rank_pattern", &paths, ranks, error) &&
                   look_up(&matcher, settings, "lora_alpha", "alpha_pattern", &paths, alphas, error);
    for (size_t i = 0; is_good && i < loras->count; i++)
        is_good = find_scale(settings, loras->items[i], ranks[i], alphas[i], &scales[i], error);
    return is_good ||
           error_prefix(error, "%s", adapter->origin ? adapter->origin : "the adapter's settings") ||
           error_hint(error,
                      "Give --adapter-config the adapter_config.json that this adapter was trained with.");
}
