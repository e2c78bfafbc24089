/* Stage 3: each parameter is padded to a multiple of the ranks and cut alone. A rank's flat buffer holds its
 * piece of each trained parameter, and its model file its piece of each frozen one. */
#include "format/deepspeed/zero.h"

#include "container/torch_tensor.h"
#include "format/groups.h"

static void clear_placeholders(struct slice *slice)
{
    const struct shape *placeholder = SHAPE(zero_version_is_before(slice, 6, 0) ? 1 : 0);
    vector_each (each, &slice->state->catalog->tensors)
        if (shape_equals(&(*each)->values->shape, placeholder) && !map_get(&slice->buffers, (*each)->name) &&
            (!placeholder->dims[0] || dtype_is_castable((*each)->working_dtype)))
            (*each)->values = NULL;
}

/* The ranks' buffers end to end, so that a parameter is one strided view, however many ranks there are. */
static const struct array *stack_ranks(struct slice *slice, array_list *parts, uint64_t length)
{
    struct loader *loader = slice->loader;
    vector_each (part, parts) {
        bool is_swap_file = (*part)->kind == ARRAY_STORED && (*part)->stored.blob->kind == BLOB_PLAIN &&
                            folder_subfolder(slice->folder, "offloaded_tensors");
        if (is_swap_file ? (*part)->count < length : (*part)->count != length) {
            error_set(loader->error, ERROR_CORRUPT,
                      "%s: has a flat buffer of %" PRIu64 " elements, where param_shapes gives %" PRIu64,
                      (*part)->kind == ARRAY_STORED ? (*part)->stored.blob->file->path : slice->folder->path,
                      (*part)->count, length);
            error_hint(loader->error, "Check that every file is from one save, and that an offloaded_tensors "
                                      "folder was copied too.");
            return NULL;
        }
        *part = array_range(*part, 0, SHAPE(length), loader->arena, loader->error);
    }
    return array_concat(parts->items, parts->count, 0, loader->arena, loader->error);
}

static uint64_t piece_count(const struct slot *slot, uint64_t ranks)
{
    return divide_up(shape_count(&slot->shape), ranks);
}

enum { EVERY_RANK = -1 };

static bool place_parameter(struct slice *slice, const struct array *master, const struct slot *slot,
                            int64_t expert_rank, int group)
{
    slot_list experts = { 0 };
    if (expert_rank == EVERY_RANK || !master)
        return zero_set_master(slice, slot->name, master, group);
    return zero_unstack_slot(slice, &(struct slot){ slot->name, slot->shape, 0 }, (uint64_t)expert_rank,
                             &experts) &&
           zero_place_slots(slice, master, &experts, group);
}

static bool place_parts(struct slice *slice, array_list *parts, const slot_list *slots, int64_t expert_rank,
                        int group)
{
    struct loader *loader = slice->loader;
    uint64_t length = 0, start = 0;
    vector_each (slot, slots)
        length = min_u64(length + piece_count(slot, parts->count), MAX_ELEMENTS + 1);
    const struct array *stacked = stack_ranks(slice, parts, length);
    if (!stacked)
        return false;
    vector_each (slot, slots) {
        uint64_t piece = piece_count(slot, parts->count);
        const struct array *padded = array_view(stacked, SHAPE(parts->count, piece), SHAPE(length, 1), start,
                                                loader->arena, loader->error);
        if (!place_parameter(slice, array_range(padded, 0, &slot->shape, loader->arena, loader->error), slot,
                             expert_rank, group))
            return false;
        start += piece;
    }
    return true;
}

/* AutoEP cuts a buffer of experts over only the ranks that share them. */
static bool place_flat(struct slice *slice, size_t flat, const slot_list *slots, int group)
{
    array_list *all = &slice->optimizer.parts[flat], parts;
    const struct value *cut = value_at(value_get(slice->optimizer.state, "ds_zero_partition_groups"), flat);
    uint64_t partitions = (uint64_t)value_integer(value_get(cut, "partition_count"), (int64_t)all->count);
    if (partitions == all->count || !zero_is_auto_ep(slice))
        return place_parts(slice, all, slots, EVERY_RANK, group);
    int64_t second_rank = value_integer(value_at(value_get(cut, "partition_ranks"), 1), 1);
    if (!partitions || all->count % partitions ||
        (second_rank != 1 && (uint64_t)second_rank != all->count / partitions))
        return error_set(slice->loader->error, ERROR_UNSUPPORTED,
                         "%s: its experts are cut among the ranks in an unknown order", slice->folder->path);
    for (uint64_t expert_rank = 0; expert_rank < all->count / partitions; expert_rank++)
        if (!zero_expert_parts(slice, all, partitions, expert_rank, second_rank == 1, &parts) ||
            !place_parts(slice, &parts, slots, (int64_t)expert_rank, group))
            return false;
    return true;
}

/* Before 0.5.4 param_shapes is one dict, and only the buffers' lengths show where each ends. */
static slot_list take_slots(const struct slice *slice, size_t flat, slot_list *rest)
{
    slot_list taken = { .items = rest->items };
    bool is_last = flat + 1 == slice->optimizer.flat_count;
    for (uint64_t length = 0;
         taken.count < rest->count && (is_last || length < slice->optimizer.parts[flat].items[0]->count);)
        length += piece_count(&taken.items[taken.count++], slice->optimizer.ranks);
    if (taken.count)
        *rest = (slot_list){ .items = rest->items + taken.count, .count = rest->count - taken.count };
    return taken;
}

static bool place_trained(struct slice *slice)
{
    const struct zero_optimizer *optimizer = &slice->optimizer;
    const struct value *shapes = zero_param_shapes(slice);
    const char *path = slice->model.file->path;
    if (!shapes || (zero_version_is_before(slice, 4, 4) && groups_count(optimizer->inner) > 1))
        return error_set(
            slice->loader->error, ERROR_UNSUPPORTED,
            "%s: this DeepSpeed release recorded no %s, so nothing says where each parameter lies", path,
            shapes ? "order for several parameter groups" : "shapes");
    if (value_is_list(shapes) && value_length(shapes) != optimizer->flat_count)
        return error_set(slice->loader->error, ERROR_CORRUPT,
                         "%s: lists %zu flat buffers, but the optimizer files have %zu", path,
                         value_length(shapes), optimizer->flat_count);
    int *groups;
    slot_list all, slots;
    if (!zero_find_sub_groups(slice, &groups) || !zero_read_slots(slice, shapes, &all))
        return false;
    for (size_t flat = 0; flat < optimizer->flat_count; flat++) {
        slots = take_slots(slice, flat, &all);
        if ((value_is_list(shapes) && !zero_read_slots(slice, value_at(shapes, flat), &slots)) ||
            !place_flat(slice, flat, &slots, groups[flat]))
            return false;
    }
    return true;
}

struct frozen {
    struct slice *slice;
    uint64_t ranks;
    slot_list slots;
    const struct array **pieces; /* per slot, each rank's */
};

static bool visit_model_file(void *context, size_t rank, const struct torch_file *file, struct error *error)
{
    struct frozen *frozen = context;
    const struct value *first = frozen->slice->model.root,
                       *fragments = value_get(file->root, "frozen_param_fragments");
    const struct value *shapes = value_get(first, "frozen_param_shapes");
    if (!zero_check_file_name(file, error) || !zero_check_same_model(file->root, first, error))
        return false;
    for (size_t i = 0; i < frozen->slots.count; i++) {
        const struct slot *slot = &frozen->slots.items[i];
        const char *name = value_text(value_key(shapes, i));
        struct stored_tensor stored;
        if (!zero_check_same(value_key(fragments, i), value_key(shapes, i), "list of frozen parameters",
                             error) ||
            !torch_tensor_parse(value_item(fragments, i), &stored, error))
            return error_prefix(error, "%s", name);
        if (!shape_equals(&stored.shape, SHAPE(divide_up(shape_count(&slot->shape), frozen->ranks))))
            return error_set(error, ERROR_CORRUPT, "its piece of %s is %s, which is no share of %s", name,
                             shape_text(&stored.shape).text, shape_text(&slot->shape).text);
        if (!(frozen->pieces[i * frozen->ranks + rank] =
                  array_stored(&stored, frozen->slice->loader->arena, error)))
            return false;
    }
    return true;
}

static bool place_frozen(struct slice *slice, uint64_t ranks)
{
    struct loader *loader = slice->loader;
    struct frozen frozen = { .slice = slice, .ranks = ranks };
    text_list paths;
    if (!zero_rank_files(slice, RANK_MODEL_FILE, ranks, &paths) ||
        !zero_read_slots(slice, value_get(slice->model.root, "frozen_param_shapes"), &frozen.slots))
        return false;
    if (!format_check_pieces(frozen.slots.count * ranks, loader->error))
        return error_prefix(loader->error, "%s", slice->folder->path);
    /* Without frozen pieces the files are only checked, and equal pickles pass or fail together. */
    if (!frozen.slots.count && !zero_drop_repeated_pickles(slice, &paths))
        return false;
    if (!(frozen.pieces = arena_array(slice->scratch, frozen.slots.count * ranks, sizeof *frozen.pieces,
                                      loader->error)) ||
        !torch_files_visit(loader->files, &paths, visit_model_file, &frozen, loader->error))
        return false;
    for (size_t i = 0; i < frozen.slots.count; i++) {
        const struct slot *slot = &frozen.slots.items[i];
        if (map_get(&slice->has_own_values, slot->name))
            continue; /* frozen after the optimizer took it */
        const struct array *padded =
            array_concat(frozen.pieces + i * ranks, ranks, 0, loader->arena, loader->error);
        if (!zero_set_master(slice, slot->name,
                             array_range(padded, 0, &slot->shape, loader->arena, loader->error), NO_GROUP))
            return false;
    }
    return true;
}

bool zero_place_stage3(struct slice *slice)
{
    uint64_t ranks = slice->optimizer.ranks;
    bool has_optimizer = ranks > 0;
    if (!has_optimizer)
        ranks = (uint64_t)value_integer(value_get(slice->model.root, "dp_world_size"), 0);
    text_list paths;
    if (!has_optimizer && zero_param_shapes(slice) && !zero_is_universal(slice->folder))
        return zero_rank_files(slice, RANK_OPTIMIZER_FILE, ranks, &paths); /* which reports them missing */
    clear_placeholders(slice);
    return (!has_optimizer || place_trained(slice)) && place_frozen(slice, ranks);
}
