/* DeepSpeed-MoE. Expert files use global numbers; the optimizer's groups use each expert rank's own. */
#include "format/deepspeed/zero.h"

#include "catalog/origin.h"
#include "catalog/sample.h"

#include <stdlib.h>
#include <string.h>

static const char expert_marker[] = ".deepspeed_moe.experts.deepspeed_experts.";

static bool visit_expert_file(void *context, size_t index, const struct torch_file *file, struct error *error)
{
    (void)index;
    return zero_check_file_name(file, error) &&
           state_dict_add_all(((struct slice *)context)->state, "", file->root);
}

static bool list_expert_files(struct slice *slice, const char *prefix, int64_t experts, text_list *paths)
{
    struct error *error = slice->loader->error;
    for (int64_t expert = 0; prefix && expert < experts; expert++) {
        const char *name =
            arena_format(slice->scratch, error, "%sexpert_%" PRId64 "_mp_rank_%02" PRIu64 "_model_states.pt",
                         prefix, expert, slice->index);
        const char *path = folder_file(slice->folder, name);
        if (!name || !(path || format_missing_file(slice->folder, name, slice->loader->error)) ||
            !vector_push(slice->scratch, paths, path, error))
            return false;
    }
    return prefix != NULL;
}

bool zero_read_experts(struct slice *slice)
{
    struct loader *loader = slice->loader;
    const struct value *counts = value_get(slice->model.root, "num_experts");
    if (!zero_check_auto_ep(slice))
        return false;
    if (slice->is_stage3)
        return true;
    /* Before 0.6.0 one file holds an expert of every layer. */
    text_list paths = { 0 };
    bool is_per_layer = !folder_match(slice->folder, "expert_#_mp_rank_*");
    const struct value *shared_count = !is_per_layer && value_is_list(counts) ? value_at(counts, 0) : counts;
    if (!list_expert_files(slice, "", value_integer(shared_count, 0), &paths))
        return false;
    for (size_t layer = 0; is_per_layer && layer < value_length(counts); layer++)
        if (!list_expert_files(slice, arena_format(slice->scratch, loader->error, "layer_%zu_", layer),
                               value_integer(value_at(counts, layer), 0), &paths))
            return false;
    return torch_files_visit(loader->files, &paths, visit_expert_file, slice, loader->error);
}

struct expert_group {
    struct slice *slice;
    const array_list *parts;
    uint64_t partitions, expert_ranks;
    struct map experts_by_layer; /* from the start of a name to the layer's count */
    array_pair_list ends;        /* masters and their working copies, under the order that is being tried */
};

static uint64_t count_experts(struct expert_group *group, const char *name, size_t prefix_size,
                              const char *rest)
{
    struct slice *slice = group->slice;
    struct error *error = slice->loader->error;
    uint64_t *count = map_get_prefix(&group->experts_by_layer, name, prefix_size);
    if (count)
        return *count;
    const char *prefix = arena_string(slice->scratch, name, prefix_size, error);
    if (!prefix || !(count = arena_new(slice->scratch, uint64_t, error)) ||
        !map_put(&group->experts_by_layer, slice->scratch, prefix, count, error))
        return 0;
    while (catalog_find(slice->state->catalog,
                        arena_format(slice->scratch, error, "%s%" PRIu64 "%s", prefix, *count, rest)))
        ++*count;
    return *count;
}

static bool number_globally(struct expert_group *group, uint64_t expert_rank, const slot_list *local,
                            slot_list *global)
{
    struct slice *slice = group->slice;
    struct error *error = slice->loader->error;
    *global = (slot_list){ 0 };
    vector_each (each, local) {
        if (zero_is_auto_ep(slice)) {
            if (!zero_unstack_slot(slice, each, expert_rank, global))
                return false;
            continue;
        }
        struct slot slot = *each;
        const char *marker = strstr(slot.name, expert_marker);
        char *rest = NULL;
        size_t prefix_size = marker ? (size_t)(marker - slot.name) + strlen(expert_marker) : 0;
        uint64_t number = marker ? strtoull(slot.name + prefix_size, &rest, 10) : 0;
        uint64_t experts = marker ? count_experts(group, slot.name, prefix_size, rest) : 0;
        if (!experts || experts % group->expert_ranks || number >= experts / group->expert_ranks)
            return error_set(error, ERROR_UNSUPPORTED,
                             "%s: %s is in a group of experts, but no expert file has it",
                             slice->model.file->path, slot.name);
        slot.name = arena_format(slice->scratch, error, "%.*s%" PRIu64 "%s", (int)prefix_size, slot.name,
                                 expert_rank * (experts / group->expert_ranks) + number, rest);
        if (!slot.name || !vector_push(slice->scratch, global, slot, error))
            return false;
    }
    return true;
}

bool zero_expert_parts(struct slice *slice, const array_list *all, uint64_t partitions, uint64_t expert_rank,
                       bool is_data_first, array_list *parts)
{
    *parts = (array_list){ 0 };
    for (uint64_t i = 0; i < partitions; i++) {
        uint64_t rank =
            is_data_first ? expert_rank * partitions + i : i * (all->count / partitions) + expert_rank;
        if (!vector_push(slice->scratch, parts, all->items[rank], slice->loader->error))
            return false;
    }
    return true;
}

static const struct array *join_partitions(const struct expert_group *group, uint64_t expert_rank,
                                           bool is_data_first)
{
    struct loader *loader = group->slice->loader;
    array_list parts;
    return zero_expert_parts(group->slice, group->parts, group->partitions, expert_rank, is_data_first,
                             &parts)
               ? array_concat(parts.items, parts.count, 0, loader->arena, loader->error)
               : NULL;
}

/* The two orders of ranks differ in the last partition, or else in the first. */
static bool pair_ends(struct slice *slice, const struct array *flat, const slot_list *slots,
                      array_pair_list *pairs, bool *may_match)
{
    struct error *error = slice->loader->error;
    if (!slots->count)
        return true;
    const struct slot *ends[] = { &slots->items[0], &slots->items[slots->count - 1] };
    *may_match = flat->count >= ends[1]->start + shape_count(&ends[1]->shape);
    for (size_t i = 0; *may_match && i < COUNT_OF(ends); i++) {
        const struct tensor *tensor = catalog_find(slice->state->catalog, ends[i]->name);
        struct array_pair pair = { .array = array_range(flat, ends[i]->start, &ends[i]->shape, slice->scratch,
                                                        error),
                                   .other = tensor ? tensor->values : NULL };
        if (!pair.array || (tensor && !vector_push(slice->scratch, pairs, pair, error)))
            return false;
        *may_match = tensor != NULL;
        slice->stray_masters = tensor ? NULL : array_origin_path(pair.array, 0);
    }
    return true;
}

/* A run has one order, so a glance does for the groups after the first. */
static bool match_working_copies(struct slice *slice, const array_pair_list *pairs, bool *match)
{
    struct loader *loader = slice->loader;
    if (!array_pairs_compare(pairs, slice->has_placed_experts ? SAMPLE_START : SAMPLE_SPREAD, loader->read,
                             loader->error))
        return false;
    vector_each (pair, pairs)
        if (!pair->match) {
            slice->stray_masters = array_origin_path(pair->array, 0);
            *match = false;
            break;
        }
    return true;
}

static bool find_slots(struct expert_group *group, uint64_t expert_rank, const struct array *flat,
                       const slot_list *local, slot_list *slots, bool *match)
{
    if (!local)
        return zero_find_slots_by_values(group->slice, flat, 2 * group->partitions - 1, NULL, slots, match);
    return number_globally(group, expert_rank, local, slots) &&
           pair_ends(group->slice, flat, slots, &group->ends, match);
}

/* Places the masters only if every expert rank's bear out this order of ranks. */
static bool try_order(struct expert_group *group, const slot_list *local, bool is_data_first, int index,
                      bool *match)
{
    struct slice *slice = group->slice;
    struct {
        const struct array *flat;
        slot_list slots;
    } *ranks = arena_array(slice->scratch, group->expert_ranks, sizeof *ranks, slice->loader->error);
    *match = true;
    group->ends.count = 0;
    for (uint64_t rank = 0; *match && rank < group->expert_ranks; rank++)
        if (!ranks || !(ranks[rank].flat = join_partitions(group, rank, is_data_first)) ||
            !find_slots(group, rank, ranks[rank].flat, local, &ranks[rank].slots, match))
            return false;
    if (!match_working_copies(slice, &group->ends, match))
        return false;
    for (uint64_t rank = 0; *match && rank < group->expert_ranks; rank++)
        if (!zero_place_slots(slice, ranks[rank].flat, &ranks[rank].slots, index))
            return false;
    return true;
}

bool zero_place_experts(struct slice *slice, size_t index, uint64_t partitions, const slot_list *slots)
{
    const struct zero_optimizer *optimizer = &slice->optimizer;
    if (!partitions || optimizer->ranks % partitions || optimizer->parts[index].count != optimizer->ranks)
        return error_set(slice->loader->error, ERROR_CORRUPT,
                         "%s: group %zu is not cut evenly among the ranks", optimizer->first.file->path,
                         index);
    /* The config that picks the order may have been saved as only a path, so the values confirm it. */
    struct expert_group group = { slice,      &optimizer->parts[index],
                                  partitions, optimizer->ranks / partitions,
                                  { 0 },      { 0 } };
    bool is_data_first = slice->has_placed_experts
                             ? slice->is_data_first
                             : value_integer(value_get(value_get(slice->model.root, "ds_config"),
                                                       "use_data_before_expert_parallelism"),
                                             0);
    const char *strays[2];
    for (int attempt = 0; attempt < 2; attempt++, is_data_first = !is_data_first) {
        bool match;
        if (!try_order(&group, slots, is_data_first, (int)index, &match))
            return false;
        strays[attempt] = slice->stray_masters;
        if (match) {
            slice->has_placed_experts = true;
            slice->is_data_first = is_data_first;
            return true;
        }
    }
    if (slots || (strays[0] && strays[1]))
        return zero_refuse_stray_experts(slice, strays[0]);
    slice->stray_masters = NULL; /* those of the wrong order */
    return zero_lose_nameless_masters(slice);
}
