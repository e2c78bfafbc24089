#include "format/megatron/stages.h"

#include "base/text.h"

#include <string.h>

static const char experts_mark[] = ".mlp.experts.", layers_prefix[] = "decoder.layers.";

/* The first match wins. */
static const struct join_rule join_rules[] = {
    { "*layernorm.weight", JOIN_REPLICAS },
    { "*layernorm.bias", JOIN_REPLICAS },
    { "*.layer_norm_*", JOIN_REPLICAS },
    { "*.router.*", JOIN_REPLICAS },
    { "*.shared_experts.gate_weight", JOIN_REPLICAS },
    { "embedding.position_embeddings.weight", JOIN_REPLICAS },
    { "embedding.word_embeddings.weight", JOIN_ROWS },
    { "output_layer.weight", JOIN_ROWS },
    { "*.linear_qkv.weight", JOIN_ROWS },
    { "*.linear_qkv.bias", JOIN_ROWS },
    { "*.linear_proj.weight", JOIN_COLUMNS },
    { "*.linear_proj.bias", JOIN_REPLICAS },
    { "*.linear_fc1.weight", JOIN_GATED_ROWS },
    { "*.linear_fc1.weight#", JOIN_GATED_ROWS },
    { "*.linear_fc1.bias", JOIN_GATED_ROWS },
    { "*.linear_fc1.bias#", JOIN_GATED_ROWS },
    { "*.linear_fc2.weight", JOIN_COLUMNS },
    { "*.linear_fc2.weight#", JOIN_COLUMNS },
    { "*.linear_fc2.bias", JOIN_REPLICAS },
    { "*.linear_fc2.bias#", JOIN_REPLICAS },
    { NULL, JOIN_UNKNOWN },
};

bool stages_init(struct stages *stages, uint64_t virtual_stages)
{
    const struct rank_grid *grid = stages->grid;
    struct error *error = grid->loader->error;
    stages->local_experts = settings_size(stages->settings, "num_experts", 0) / grid->expert_ranks;
    stages->count = virtual_stages * grid->pipeline_ranks;
    if (stages->local_experts > MAX_RANKS)
        return error_set(error, ERROR_UNSUPPORTED, "has more than the limit of %d experts on a rank",
                         MAX_RANKS);
    if (stages->count > MAX_RANKS)
        return error_set(error, ERROR_UNSUPPORTED, "has more than the limit of %d pipeline stages",
                         MAX_RANKS);
    stages->states = arena_array(&stages->joiner.scratch, stages->count, sizeof *stages->states, error);
    return stages->states != NULL;
}

/* One tensor of a file, on its way to its stage. */
struct arrival {
    struct sliced_state *state;
    const char *name;
    struct rank_slice slice;
    uint64_t first_expert;
    struct arena *scratch;
};

/* Up to Core 0.16, grouped experts could be two tensors, in which each expert's matrix lies transposed. */
static bool add_packed_experts(struct stages *stages, struct arrival arrival, bool is_first_layer)
{
    struct loader *loader = stages->joiner.loader;
    const struct array *packed = arrival.slice.values;
    uint64_t hidden = settings_size(stages->settings, "hidden_size", 1), experts = stages->local_experts;
    if (!experts || !packed->count || packed->count % (experts * hidden))
        return error_set(loader->error, ERROR_CORRUPT, "%s does not hold %" PRIu64 " experts", arrival.name,
                         experts);
    uint64_t width = packed->count / experts / hidden;
    uint64_t rows = is_first_layer ? width : hidden, columns = is_first_layer ? hidden : width;
    for (uint64_t expert = 0; expert < experts; expert++) {
        const char *name =
            arena_format(arrival.scratch, loader->error, "%.*slocal_experts.%" PRIu64 ".linear_fc%d.weight",
                         (int)(strlen(arrival.name) - strlen("weight1")), arrival.name,
                         arrival.first_expert + expert, is_first_layer ? 1 : 2);
        arrival.slice.values = array_view(packed, SHAPE(rows, columns), SHAPE(1, rows),
                                          expert * rows * columns, loader->arena, loader->error);
        if (!joiner_add(&stages->joiner, arrival.state, name, arrival.slice))
            return false;
    }
    return true;
}

/* Each rank numbers its experts from 0. `rest` is the part of the name within the module of experts. */
static bool add_expert(struct stages *stages, struct arrival arrival, const char *rest)
{
    struct error *error = stages->joiner.loader->error;
    uint64_t numbers[2], local;
    const char *number;
    if (text_equals(rest, "weight1") || text_equals(rest, "weight2"))
        return add_packed_experts(stages, arrival, text_equals(rest, "weight1"));
    if (text_match(rest, "local_experts.#.*", &local)) {
        number = strchr(rest, '.') + 1;
    } else if (text_match(rest, "linear_fc#.weight#", numbers) ||
               text_match(rest, "linear_fc#.bias#", numbers)) {
        number = strpbrk(strchr(rest, '.'), "0123456789");
        local = numbers[1];
    } else {
        return error_set(error, ERROR_UNSUPPORTED, "%s: ckptfs does not know which experts it holds",
                         arrival.name);
    }
    if (local >= stages->local_experts)
        return error_set(error, ERROR_CORRUPT, "%s: a rank has only %" PRIu64 " experts", arrival.name,
                         stages->local_experts);
    const char *name =
        arena_format(arrival.scratch, error, "%.*s%" PRIu64 "%s", (int)(number - arrival.name), arrival.name,
                     arrival.first_expert + local, number + strspn(number, "0123456789"));
    return joiner_add(&stages->joiner, arrival.state, name, arrival.slice);
}

static uint64_t expert_slice_of(const struct rank_grid *grid, const struct rank_file *file)
{
    if (grid->expert_tensor_ranks == grid->tensor_ranks)
        return file->tensor_rank;
    return file->writer < 0 ? 0 : (uint64_t)file->writer % grid->expert_tensor_ranks;
}

bool stages_add(struct stages *stages, struct rank_file *file, uint64_t virtual_stage,
                const struct value *dict)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct arrival arrival = {
        .state = &stages->states[virtual_stage * stages->grid->pipeline_ranks + file->pipeline_rank],
        .first_expert = file->expert_rank * stages->local_experts,
        .scratch = &scratch,
    };
    for (size_t i = 0; i < value_pairs(dict); i++) {
        const char *name = arrival.name = value_text(value_key(dict, i));
        if (text_match(name, "*_extra_state*", NULL) || value_is_none(value_item(dict, i)))
            continue;
        const struct array *values = joiner_read_tensor(&stages->joiner, name, value_item(dict, i));
        if (!values)
            return false;
        const char *in_experts = text_after(strstr(name, experts_mark), experts_mark);
        arrival.slice =
            (struct rank_slice){ in_experts ? expert_slice_of(stages->grid, file) : file->tensor_rank, values,
                                 file->path };
        if (in_experts || text_ends_with(name, ".mlp.linear_fc2.weight"))
            file->witness = values;
        if (!(in_experts ? add_expert(stages, arrival, in_experts)
                         : joiner_add(&stages->joiner, arrival.state, name, arrival.slice)))
            return false;
    }
    return true;
}

static const struct array *join_tensor(struct stages *stages, const struct sliced_tensor *tensor)
{
    const struct rank_grid *grid = stages->grid;
    enum join join = join_for(join_rules, tensor->name);
    bool is_gated =
        settings_is_on(stages->settings, "swiglu") || settings_is_on(stages->settings, "quick_geglu");
    return joiner_join(&stages->joiner, tensor, join == JOIN_GATED_ROWS && !is_gated ? JOIN_ROWS : join,
                       strstr(tensor->name, experts_mark) ? grid->expert_tensor_ranks : grid->tensor_ranks);
}

/* A stage that needs the embedding, as a tied output layer does, keeps a copy. */
static const struct sliced_tensor *find_original(const struct stages *stages,
                                                 const struct sliced_tensor *tensor)
{
    static const char embedding[] = "embedding.word_embeddings.weight";
    bool is_tied = text_equals(tensor->name, "output_layer.weight") &&
                   !settings_is_on(stages->settings, "untie_embeddings_and_output_weights");
    const struct sliced_tensor *original = is_tied || text_equals(tensor->name, embedding)
                                               ? map_get(&stages->states[0].by_name, embedding)
                                               : NULL;
    return original == tensor ? NULL : original;
}

static bool add_tensor(struct stages *stages, const struct sliced_tensor *tensor, const char *name)
{
    struct loader *loader = stages->joiner.loader;
    const struct array *values = join_tensor(stages, tensor);
    const struct sliced_tensor *original = values ? find_original(stages, tensor) : NULL;
    if (!original)
        return catalog_add(loader->catalog, name, values, loader->error) != NULL;
    struct repeat repeat = { original->name,
                             original->slices.items[0],
                             { 0, values, tensor->slices.items[0].path } };
    repeat.first.values = join_tensor(stages, original);
    return repeat.first.values && joiner_expect_equal(&stages->joiner, repeat);
}

/* Each stage numbers its layers from 0. Adds its count to `*layers`. */
static bool add_stage(struct stages *stages, const struct sliced_state *state, uint64_t *layers)
{
    uint64_t first = *layers, local;
    vector_each (tensor, &state->tensors) {
        const char *name = (*tensor)->name, *number = text_after(name, layers_prefix);
        if (text_match(number, "#.*", &local)) {
            uint64_t layer = first + min_u64(local, INT32_MAX);
            *layers = max_u64(*layers, layer + 1);
            name = arena_format(&stages->joiner.scratch, stages->joiner.loader->error, "%s%" PRIu64 "%s",
                                layers_prefix, layer, strchr(number, '.'));
        }
        if (!add_tensor(stages, *tensor, name))
            return false;
    }
    return true;
}

bool stages_fill_catalog(struct stages *stages)
{
    uint64_t layers = 0, expected = settings_size(stages->settings, "num_layers", 0);
    for (uint64_t stage = 0; stage < stages->count; stage++)
        if (!add_stage(stages, &stages->states[stage], &layers))
            return false;
    return layers == expected ||
           error_set(stages->joiner.loader->error, ERROR_UNSUPPORTED,
                     "its stages have %" PRIu64 " decoder layers, but num_layers is %" PRIu64, layers,
                     expected);
}
