/* AutoTP: each slice is a whole checkpoint of local tensors, and universal_checkpoint_info says how they
 * join. */
#include "format/deepspeed/zero.h"

#include "base/text.h"
#include "catalog/sample.h"
#include "catalog/tiling.h"
#include "format/replicas.h"

#include <ctype.h>
#include <string.h>

struct rule {
    const char *refusal;
    const struct value *affine_map, *sub_params, *widths;
    bool is_replicated, is_row_parallel, is_vocabulary;
};

struct joiner {
    struct loader *loader;
    struct arena scratch;
    struct map rules;
    int64_t vocabulary_size;
    size_t count;
    array_pair_list replicas; /* for each parameter that is compared, the first rank with each other */
    const char *name;         /* these three are of the tensor at hand */
    bool is_buffer;
    const struct array **slices;
};

/* AutoTP writes only ^<escaped name>$. Other writers' real expressions come with conventions of their own. */
static struct rule *rule_for(struct joiner *joiner, const struct value *pattern)
{
    struct error *error = joiner->loader->error;
    const char *text = value_text(pattern), *at = text_after(text, "^");
    char *name = at ? arena_array(&joiner->scratch, strlen(at) + 1, 1, error) : NULL, *end = name;
    for (; name && *at && !strchr(".^$*+?{}[]|()", *at); at++) {
        if (*at == '\\' && (!*++at || isalnum((unsigned char)*at)))
            break;
        *end++ = *at;
    }
    if (!text_equals(at, "$"))
        return error_null(error, ERROR_UNSUPPORTED, "the pattern %s was not written by AutoTP",
                          text ? text : "None");
    return map_ensure(&joiner->rules, &joiner->scratch, name_unwrap(name, &joiner->scratch, error),
                      sizeof(struct rule), error);
}

enum mark { REFUSED, AVERAGED, AFFINE_MAP, WIDTHS, SUB_PARAMS, REPLICATED, ROW_PARALLEL, VOCABULARY };

/* `patterns` is a list, or a dict from each pattern to its detail. */
static bool mark_all(struct joiner *joiner, const struct value *patterns, enum mark mark,
                     const struct value *detail)
{
    for (size_t i = 0; i < value_length(patterns) + value_pairs(patterns); i++) {
        struct rule *rule =
            rule_for(joiner, value_is_list(patterns) ? value_at(patterns, i) : value_key(patterns, i));
        if (!rule)
            return false;
        detail = value_is_list(patterns) ? detail : value_item(patterns, i);
        if (mark == REFUSED || mark == AVERAGED)
            rule->refusal = mark == REFUSED && value_text(detail)
                                ? value_text(detail)
                                : "it is joined in a way that AutoTP does not use";
        rule->affine_map = mark == AFFINE_MAP ? detail : rule->affine_map;
        rule->widths = mark == WIDTHS ? detail : rule->widths;
        rule->sub_params = mark == SUB_PARAMS ? detail : rule->sub_params;
        rule->is_replicated |= mark == REPLICATED;
        rule->is_row_parallel |= mark == ROW_PARALLEL;
        rule->is_vocabulary |= mark == VOCABULARY;
    }
    return true;
}

static bool read_rules(struct joiner *joiner, const struct value *info)
{
    static const struct {
        const char *key;
        enum mark mark;
    } lists[] = {
        { "autotp_unsupported_parameter_patterns", REFUSED },
        { "parameter_to_average_patterns", AVERAGED },
        { "parameter_with_2_sub_params_cat_dim_0", AVERAGED },
        { "sub_param_shard_widths", WIDTHS },
        { "tp_replicated_parameter_patterns", REPLICATED },
        { "parameter_with_row_parallelism_patterns", ROW_PARALLEL },
        { "vocabulary_parameter_patterns", VOCABULARY },
    };
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        if (!mark_all(joiner, value_get(info, lists[i].key), lists[i].mark, NULL))
            return false;
    const struct value *fused = value_get(info, "parameter_with_sub_params"),
                       *maps = value_get(info, "affine_map");
    for (size_t i = 0; i < value_length(fused); i++)
        if (!mark_all(joiner, value_get(value_at(fused, i), "patterns"), SUB_PARAMS, value_at(fused, i)))
            return false;
    if (maps && value_integer(value_get(maps, "version"), 0) != 1)
        return error_set(joiner->loader->error, ERROR_UNSUPPORTED,
                         "its affine_map has a version that ckptfs does not know");
    joiner->vocabulary_size = value_integer(value_get(info, "original_vocab_size"), -1);
    return mark_all(joiner, value_get(maps, "params"), AFFINE_MAP, NULL);
}

/* A piece is a strided view of a slice ("dest") and a box of the whole ("source"). */
static bool read_affine_piece(struct joiner *joiner, const struct value *piece, const struct array *slice,
                              const struct shape *whole, struct box *box)
{
    struct loader *loader = joiner->loader;
    const struct value *source = value_get(piece, "source"), *dest = value_get(piece, "dest");
    struct shape shape, source_strides, strides, row_major = shape_strides(whole);
    if (!value_shape(value_get(piece, "shape"), &shape, loader->error) ||
        !value_shape(value_at(source, 1), &source_strides, loader->error) ||
        !value_shape(value_at(dest, 1), &strides, loader->error))
        return false;
    uint64_t offset = (uint64_t)value_integer(value_at(source, 0), -1);
    if (value_get(piece, "scale") || !shape_equals(&source_strides, &row_major) ||
        offset > shape_count(whole))
        return error_set(loader->error, ERROR_UNSUPPORTED,
                         "a slice of it is scaled, or is no box of the whole");
    box->corner.rank = whole->rank;
    for (unsigned d = 0; d < whole->rank && row_major.dims[d]; offset %= row_major.dims[d++])
        box->corner.dims[d] = offset / row_major.dims[d];
    box->values = array_view(slice, &shape, &strides, (uint64_t)value_integer(value_at(dest, 0), -1),
                             loader->arena, loader->error);
    return box->values != NULL;
}

static const struct array *join_affine(struct joiner *joiner, const struct value *map)
{
    struct loader *loader = joiner->loader;
    const struct value *ranks = value_get(map, "ranks");
    struct shape whole, local;
    box_list boxes = { 0 };
    if (!value_shape(value_get(map, "logical_shape"), &whole, loader->error))
        return NULL;
    for (size_t i = 0; i < value_pairs(ranks); i++) {
        uint64_t rank = (uint64_t)value_integer(value_key(ranks, i), -1);
        const struct value *pieces = value_get(value_item(ranks, i), "pieces");
        if (rank >= joiner->count ||
            !value_shape(value_get(value_item(ranks, i), "shard_shape"), &local, loader->error) ||
            shape_count(&local) != joiner->slices[rank]->count)
            return error_null(loader->error, ERROR_CORRUPT,
                              "its slices are not those that affine_map describes");
        for (size_t p = 0; p < value_length(pieces); p++) {
            struct box box = { 0 };
            if (!read_affine_piece(joiner, value_at(pieces, p), joiner->slices[rank], &whole, &box) ||
                !vector_push(&joiner->scratch, &boxes, box, loader->error))
                return NULL;
        }
    }
    if (!replicas_add_boxes(loader, joiner->name, &boxes, joiner->is_buffer))
        return NULL;
    return array_from_boxes(joiner->slices[0]->dtype, &whole, &boxes, true, loader->arena, loader->error);
}

/* A fused weight: each slice holds its share of part 0, then of part 1, and so on. */
static const struct array *join_sub_params(struct joiner *joiner, const struct rule *rule)
{
    struct loader *loader = joiner->loader;
    uint64_t dimension = (uint64_t)value_integer(value_get(rule->sub_params, "partition_dim"), -1);
    const struct value *sizes = value_at(value_get(rule->sub_params, "shape"), dimension);
    uint64_t count = rule->widths           ? value_length(rule->widths)
                     : value_is_list(sizes) ? value_length(sizes)
                                            : (uint64_t)value_integer(sizes, 0);
    uint64_t *taken = arena_array(&joiner->scratch, joiner->count, sizeof *taken, loader->error);
    array_list parts = { 0 };
    if (!taken)
        return NULL;
    if (dimension >= joiner->slices[0]->shape.rank || count > joiner->slices[0]->shape.dims[dimension])
        return error_null(loader->error, ERROR_CORRUPT, "its parts do not fit its slices");
    for (size_t part = 0; part < count; part++)
        for (size_t rank = 0; rank < joiner->count; rank++) {
            uint64_t width =
                rule->widths ? (uint64_t)value_integer(value_at(value_at(rule->widths, part), rank), -1)
                : value_is_list(sizes) ? (uint64_t)value_integer(value_at(sizes, part), -1) / joiner->count
                                       : joiner->slices[rank]->shape.dims[dimension] / count;
            const struct array *piece = array_slice(joiner->slices[rank], (unsigned)dimension, taken[rank],
                                                    width, loader->arena, loader->error);
            if (!piece || !vector_push(&joiner->scratch, &parts, piece, loader->error))
                return NULL;
            taken[rank] += width;
        }
    for (size_t rank = 0; rank < joiner->count; rank++)
        if (taken[rank] != joiner->slices[rank]->shape.dims[dimension])
            return error_null(loader->error, ERROR_CORRUPT, "its parts do not fill its slices");
    return array_concat(parts.items, parts.count, (unsigned)dimension, loader->arena, loader->error);
}

static bool pair_replicas(struct joiner *joiner)
{
    enum { MOST_COMPARED = 16 };
    if (joiner->is_buffer || joiner->replicas.count == MOST_COMPARED * (joiner->count - 1) ||
        zero_is_stand_in(joiner->slices[0]))
        return true;
    for (size_t rank = 1; rank < joiner->count; rank++) {
        struct array_pair pair = { .array = joiner->slices[0], .other = joiner->slices[rank] };
        if (!vector_push(&joiner->scratch, &joiner->replicas, pair, joiner->loader->error))
            return false;
    }
    return true;
}

/* Copies of a few parameters, such as the norms of attention heads, drift apart in a healthy run. */
static bool check_replicas(const struct joiner *joiner)
{
    enum { LEAST_COMPARED = 3 };
    struct loader *loader = joiner->loader;
    size_t others = joiner->count - 1;
    if (joiner->replicas.count < LEAST_COMPARED * others)
        return true;
    if (!array_pairs_compare(&joiner->replicas, SAMPLE_START, loader->read, loader->error))
        return false;
    for (size_t rank = 1; rank < joiner->count; rank++) {
        bool has_match = false;
        for (size_t i = rank - 1; i < joiner->replicas.count; i += others)
            has_match |= joiner->replicas.items[i].match;
        if (!has_match) {
            error_set(
                loader->error, ERROR_CORRUPT,
                "is from another run than the files of mp_rank_%02zu: the weights that they both hold differ",
                rank);
            return format_hint_one_save(loader->error);
        }
    }
    return true;
}

static const struct array *take_one_replica(struct joiner *joiner)
{
    for (size_t rank = 1; rank < joiner->count; rank++)
        if (!replicas_add(joiner->loader, (struct replica){ joiner->name, joiner->slices[0],
                                                            joiner->slices[rank], joiner->is_buffer }))
            return NULL;
    return joiner->slices[0];
}

static const struct array *join(struct joiner *joiner, const struct rule *rule)
{
    struct loader *loader = joiner->loader;
    if (rule->refusal)
        return error_null(loader->error, ERROR_UNSUPPORTED, "cannot be joined: %s", rule->refusal);
    if (rule->is_replicated && !pair_replicas(joiner))
        return NULL;
    if (rule->affine_map)
        return join_affine(joiner, rule->affine_map);
    if (rule->is_replicated)
        return take_one_replica(joiner);
    if (rule->sub_params)
        return join_sub_params(joiner, rule);
    const struct array *whole =
        array_concat(joiner->slices, joiner->count, rule->is_row_parallel, loader->arena, loader->error);
    /* The size is that of the first such table, so it only ever trims padding, which is less than a row per
     * rank. */
    uint64_t rows = (uint64_t)joiner->vocabulary_size;
    if (whole && rule->is_vocabulary && rows < whole->shape.dims[0] &&
        whole->shape.dims[0] - rows < joiner->count)
        return array_slice(whole, 0, 0, rows, loader->arena, loader->error);
    return whole;
}

static bool join_tensor(struct joiner *joiner, const struct rule *rule, struct catalog **catalogs,
                        struct tensor *tensor, bool is_working_copy)
{
    for (size_t rank = 0; rank < joiner->count; rank++) {
        const struct tensor *local = catalog_find(catalogs[rank], tensor->name);
        if (!local || !(joiner->slices[rank] = is_working_copy ? local->working_copy : local->values))
            return error_set(joiner->loader->error, ERROR_UNSUPPORTED,
                             "model-parallel rank %zu does not hold it", rank);
    }
    return (*(is_working_copy ? &tensor->working_copy : &tensor->values) = join(joiner, rule)) != NULL;
}

static bool join_all(struct joiner *joiner, const struct value *info, const struct map *buffers,
                     struct catalog **catalogs)
{
    static const struct rule by_rows, replicated = { .is_replicated = true };
    struct error *error = joiner->loader->error;
    struct catalog *whole = catalogs[0];
    if (!read_rules(joiner, info) ||
        !(joiner->slices = arena_array(&joiner->scratch, joiner->count, sizeof *joiner->slices, error)))
        return false;
    for (size_t rank = 1; rank < joiner->count; rank++)
        if (catalogs[rank]->tensors.count != whole->tensors.count)
            return error_set(error, ERROR_CORRUPT, "model-parallel ranks 0 and %zu hold different tensors",
                             rank);
    vector_each (each, &whole->tensors) {
        struct tensor *tensor = *each;
        const struct rule *rule = map_get(&joiner->rules, tensor->name);
        joiner->name = tensor->name;
        joiner->is_buffer = map_get(buffers, tensor->name) != NULL;
        rule = rule ? rule : joiner->is_buffer ? &replicated : &by_rows;
        if (tensor->tied_to || !tensor->values)
            continue;
        if (!join_tensor(joiner, rule, catalogs, tensor, false) ||
            (tensor->working_copy && !join_tensor(joiner, rule, catalogs, tensor, true)))
            return error_prefix(error, "%s", tensor->name);
    }
    catalog_refresh_ties(whole);
    return check_replicas(joiner);
}

bool zero_join_slices(const struct slice *first, struct catalog **catalogs, size_t count)
{
    struct loader *loader = first->loader;
    const struct value *info = value_get(first->model.root, "universal_checkpoint_info");
    if (!value_is_dict(info)) {
        error_set(loader->error, ERROR_UNSUPPORTED,
                  "%s: is one of %zu tensor-parallel slices, and does not record how they join",
                  first->model.file->path, count);
        return error_hint(
            loader->error,
            "DeepSpeed records that from 0.18.9 on. Load the checkpoint there and save it again.");
    }
    struct joiner joiner = { .loader = loader, .count = count };
    bool is_joined = join_all(&joiner, info, &first->buffers, catalogs);
    arena_destroy(&joiner.scratch);
    return is_joined || error_prefix(loader->error, "%s", first->model.file->path);
}
