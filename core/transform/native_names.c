#include "transform/native_names.h"

#include "base/text.h"
#include "container/json.h"
#include "format/derived_config.h"

#include <string.h>

struct translator {
    const struct native_family *family;
    struct decoder decoder;
    bool has_rotary_pairs, has_zero_centred_norms;
    struct catalog *hub;
    struct map renamed; /* from a trained name to its Hub name, for ties */
    struct arena *scratch;
    struct error *error;
};

const struct native_family *native_family_of(const struct catalog *catalog, const cJSON *config)
{
    if (catalog->has_hub_names)
        return NULL;
    if (text_after(catalog->format, megatron_family.trainer))
        return &megatron_family;
    /* Remote code may have kept Meta's names, and then they are the Hub's. */
    bool is_meta = catalog_find(catalog, meta_family.embedding) &&
                   catalog_find(catalog, "layers.0.attention_norm.weight") && !json_get(config, "auto_map");
    return is_meta ? &meta_family : NULL;
}

/* A view of `array`, whose rows are counted by the leading dimensions of `rows`, as a matrix again. */
static const struct array *select_rows(const struct translator *translator, const struct array *array,
                                       struct shape rows, struct shape row_strides, uint64_t first_row)
{
    struct arena *arena = translator->hub->arena;
    struct shape result = array->shape;
    uint64_t width = shape_strides(&array->shape).dims[0];
    result.dims[0] = shape_count(&rows);
    for (unsigned d = 0; d < rows.rank; d++)
        row_strides.dims[d] *= width;
    rows.dims[rows.rank++] = width;
    row_strides.dims[row_strides.rank++] = 1;
    array = array_view(array, &rows, &row_strides, first_row * width, arena, translator->error);
    return array_range(array, 0, &result, arena, translator->error);
}

static bool check_rows(const struct translator *translator, const struct array *array, bool is_fitting)
{
    const struct decoder *decoder = &translator->decoder;
    return is_fitting ||
           error_set(translator->error, ERROR_CORRUPT,
                     "its shape %s does not fit %" PRIu64 " query heads and %" PRIu64
                     " key-value heads of size %" PRIu64,
                     shape_text(&array->shape).text, decoder->heads, decoder->key_heads, decoder->head_size);
}

/* In each head, the even rows and then the odd ones. */
static const struct array *order_for_rotation(const struct translator *translator, const struct array *array)
{
    uint64_t size = translator->decoder.head_size;
    if (!array || !translator->has_rotary_pairs)
        return array;
    if (!check_rows(translator, array, size % 2 == 0 && array->shape.dims[0] % size == 0))
        return NULL;
    return select_rows(translator, array, *SHAPE(array->shape.dims[0] / size, 2, size / 2),
                       *SHAPE(size, 1, 2), 0);
}

static const struct array *unfuse_heads(const struct translator *translator, const struct array *array,
                                        enum recipe part)
{
    const struct decoder *decoder = &translator->decoder;
    uint64_t size = decoder->head_size, queries = decoder->heads / decoder->key_heads * size;
    uint64_t block = queries + 2 * size;
    if (!check_rows(translator, array, array->shape.dims[0] == decoder->key_heads * block))
        return NULL;
    if (part == RECIPE_QUERIES)
        return select_rows(translator, array, *SHAPE(decoder->key_heads, queries), *SHAPE(block, 1), 0);
    return select_rows(translator, array, *SHAPE(decoder->key_heads, size), *SHAPE(block, 1),
                       part == RECIPE_KEYS ? queries : queries + size);
}

static const struct array *follow_recipe(const struct translator *translator, const struct array *array,
                                         enum recipe recipe, uint64_t expert)
{
    struct arena *arena = translator->hub->arena;
    struct error *error = translator->error;
    const uint64_t *dims = array->shape.dims, vocabulary = translator->decoder.vocabulary;
    switch (recipe) {
    case RECIPE_NORM:
        return translator->has_zero_centred_norms ? array_plus_one(array, arena, error) : array;
    case RECIPE_PADDED_VOCABULARY:
        return vocabulary && vocabulary < dims[0] ? array_slice(array, 0, 0, vocabulary, arena, error)
                                                  : array;
    case RECIPE_ROTATED:
        return order_for_rotation(translator, array);
    case RECIPE_QUERIES:
    case RECIPE_KEYS:
        return order_for_rotation(translator, unfuse_heads(translator, array, recipe));
    case RECIPE_VALUES:
        return unfuse_heads(translator, array, recipe);
    case RECIPE_FIRST_HALF:
        return array_slice(array, 0, 0, dims[0] / 2, arena, error);
    case RECIPE_SECOND_HALF:
        return array_slice(array, 0, dims[0] / 2, dims[0] - dims[0] / 2, arena, error);
    case RECIPE_EACH_EXPERT:
        return array_entry(array, expert, arena, error);
    default:
        return array;
    }
}

/* Puts `numbers` in place of each `#`. */
static const char *spell(const struct translator *translator, const char *pattern, const uint64_t *numbers)
{
    for (const char *mark; pattern && (mark = strchr(pattern, '#'));)
        pattern = arena_format(translator->scratch, translator->error, "%.*s%" PRIu64 "%s",
                               (int)(mark - pattern), pattern, *numbers++, mark + 1);
    return pattern;
}

static const char *replace_end(const struct translator *translator, const char *name, const char *end,
                               const char *replacement)
{
    if (!text_ends_with(name, end))
        return name;
    return arena_format(translator->scratch, translator->error, "%.*s%s", (int)(strlen(name) - strlen(end)),
                        name, replacement);
}

static bool add_part(struct translator *translator, const struct tensor *trained,
                     const struct name_rule *rule, const uint64_t numbers[2])
{
    struct tensor part = *trained;
    const char *name = spell(translator, rule->hub, numbers);
    if (text_ends_with(trained->name, "bias"))
        name = replace_end(translator, name, "weight", "bias");
    if (!(part.values = follow_recipe(translator, trained->values, rule->recipe, numbers[1])))
        return false;
    if (trained->working_copy &&
        !(part.working_copy =
              array_cast(follow_recipe(translator, trained->working_copy, rule->recipe, numbers[1]),
                         trained->working_copy->dtype, translator->hub->arena, translator->error)))
        return false;
    const struct tensor *added = catalog_add_like(translator->hub, name, &part, translator->error);
    return added &&
           map_put(&translator->renamed, translator->scratch, trained->name, added->name, translator->error);
}

static bool apply_rule(struct translator *translator, const struct tensor *trained,
                       const struct name_rule *rule, uint64_t numbers[2])
{
    const struct shape *shape = &trained->values->shape;
    bool is_stacked = rule->recipe == RECIPE_EACH_EXPERT;
    if (rule->recipe == RECIPE_NO_WEIGHT)
        return true;
    if (!trained->values->count || (is_stacked ? shape->rank != 3 : shape->rank != 1 && shape->rank != 2))
        return error_set(translator->error, ERROR_CORRUPT, "has the unexpected shape %s",
                         shape_text(shape).text);
    if (!is_stacked)
        return add_part(translator, trained, rule, numbers);
    for (numbers[1] = 0; numbers[1] < shape->dims[0]; numbers[1]++)
        if (!add_part(translator, trained, rule, numbers))
            return false;
    return true;
}

static bool translate_tensor(struct translator *translator, const struct tensor *trained)
{
    const char *weight = replace_end(translator, trained->name, "bias", "weight");
    bool has_place = false;
    for (const struct name_rule *rule = translator->family->rules; rule->trained; rule++) {
        uint64_t numbers[2] = { 0 };
        if ((rule->trait & translator->decoder.traits) != rule->trait ||
            !text_match(weight, rule->trained, numbers))
            continue;
        if (!apply_rule(translator, trained, rule, numbers))
            return error_prefix(translator->error, "%s", trained->name);
        has_place = true;
    }
    return has_place || error_set(translator->error, ERROR_UNSUPPORTED, "the Hub's %s has no place for %s",
                                  translator->decoder.model_type, trained->name);
}

static bool translate(struct translator *translator, struct catalog *catalog)
{
    const char *model_type = translator->decoder.model_type;
    if (!text_match_any(model_type, translator->family->model_types))
        return error_set(translator->error, ERROR_UNSUPPORTED,
                         "ckptfs does not know how %s would lay out a %s", translator->family->trainer,
                         model_type);
    translator->has_rotary_pairs = text_match_any(model_type, translator->family->with_rotary_pairs);
    vector_each (tensor, &catalog->tensors)
        if (!translate_tensor(translator, *tensor))
            return false;
    vector_each (tensor, &translator->hub->tensors)
        if ((*tensor)->tied_to)
            (*tensor)->tied_to = map_get(&translator->renamed, (*tensor)->tied_to);
    return decoder_check(&translator->decoder, translator->hub, translator->error);
}

bool transform_native_names(struct catalog *catalog, const cJSON *config, struct error *error)
{
    const struct native_family *family = native_family_of(catalog, config);
    if (!family || catalog->is_untranslated)
        return true;
    CLEANUP(json_free) cJSON *derived = derived_config_parse(catalog, error);
    if (!derived)
        return false;
    if (!config && !decoder_is_known(derived)) {
        error_set(error, ERROR_UNSUPPORTED,
                  "has the names of %s, and only a config tells how its attention weights map to the Hub's",
                  family->trainer);
        return error_hint(error,
                          "Give --base the model that training started from, or --config. With --names "
                          "trained, the tensors are served as they are.");
    }
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct catalog hub = *catalog;
    memset(&hub.tensors, 0, sizeof hub.tensors);
    hub.by_name = (struct map){ 0 };
    hub.has_hub_names = true;
    struct translator translator = {
        .family = family,
        .has_zero_centred_norms = cJSON_IsTrue(derived_config_fact(derived, FACT_ZERO_CENTRED_NORMS)),
        .hub = &hub,
        .scratch = &scratch,
        .error = error,
    };
    if (!decoder_read(config ? config : derived, &translator.decoder, error) ||
        !translate(&translator, catalog))
        return error_hint(error, "With --names trained, the tensors are served as they are.");
    *catalog = hub;
    return true;
}
