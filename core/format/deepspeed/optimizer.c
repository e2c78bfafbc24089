/* Reads a slice's optimizer files: each rank's part of each flat buffer of masters. */
#include "format/deepspeed/zero.h"

#include "base/text.h"
#include "catalog/origin.h"
#include "catalog/sample.h"
#include "container/torch_tensor.h"
#include "format/groups.h"
#include "format/rank_traces.h"
#include "io/path.h"

#include <string.h>

static const struct value *masters_of(const struct value *state)
{
    static const char *const keys[] = { "single_partition_of_fp32_groups", "fp32_flat_groups",
                                        "local_sub_partitions_of_fp32_groups" };
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        if (value_is_list(value_get(state, keys[i])))
            return value_get(state, keys[i]);
    return NULL;
}

static const struct value *inner_of(const struct value *state)
{
    const struct value *inner = value_get(state, "base_optimizer_state");
    return inner ? inner : value_get(state, "optimizer_state_dict");
}

static int64_t count_ranks(const struct slice *slice, const struct value *state)
{
    const struct value *counts = value_get(state, "partition_count");
    /* The first stage 1 did not always say. */
    int64_t ranks = value_integer(counts ? counts : value_get(slice->model.root, "dp_world_size"), 0);
    for (size_t i = 0; i < value_length(counts); i++)
        if (value_integer(value_at(counts, i), 0) > ranks)
            ranks = value_integer(value_at(counts, i), 0);
    return ranks;
}

static const struct value *step_of(const struct value *inner)
{
    const struct value *elastic = value_at(inner, 0);
    return value_get(elastic ? elastic : value_item(value_get(inner, "state"), 0), "step");
}

/* Some optimizers count their steps in the group. */
static const struct zero_key group_keys[] = { { "lr", "learning rate" },
                                              { "step", "optimizer step" },
                                              { "weight_decay", "weight decay" },
                                              { "initial_lr", "initial learning rate" },
                                              { 0 } };

static bool check_same_save(const struct slice *slice, const struct value *root, struct error *error)
{
    const struct zero_optimizer *optimizer = &slice->optimizer;
    const struct value *state = value_get(root, "optimizer_state_dict"), *inner = inner_of(state);
    struct value ranks = { .kind = VALUE_INTEGER, .integer = count_ranks(slice, state) };
    struct value first_ranks = { .kind = VALUE_INTEGER, .integer = (int64_t)optimizer->ranks };
    if (!masters_of(state) || value_length(masters_of(state)) != optimizer->flat_count)
        return error_set(error, ERROR_CORRUPT, "has other parameter groups than the first rank's file");
    return zero_check_same(&ranks, &first_ranks, "number of ranks", error) &&
           zero_check_same(value_get(root, "ds_version"), value_get(optimizer->first.root, "ds_version"),
                           "DeepSpeed version", error) &&
           zero_check_same(step_of(inner), step_of(optimizer->inner), "optimizer step", error) &&
           zero_check_same_keys(groups_at(inner, 0), groups_at(optimizer->inner, 0), group_keys, error) &&
           zero_check_same(value_get(value_get(state, "loss_scaler"), "cur_iter"),
                           value_get(value_get(optimizer->state, "loss_scaler"), "cur_iter"),
                           "loss scaler's step", error);
}

/* Under NVMe offload the pickle's master is empty, and its raw bytes are in a file named for it. */
static const struct array *read_swapped(struct slice *slice, size_t rank, const char *id, enum dtype dtype)
{
    struct loader *loader = slice->loader;
    if (strchr(id, '/'))
        return error_null(loader->error, ERROR_CORRUPT, "names the swap file %s, which is outside its folder",
                          id);
    /* Before 0.18.0 all ranks shared one folder and the same names, so only a single rank's is whole. */
    bool is_shared = slice->optimizer.ranks == 1 && zero_version_is_before(slice, 18, 0);
    const char *relative =
        is_shared ? "offloaded_tensors"
                  : arena_format(slice->scratch, loader->error, "offloaded_tensors/rank%02zu", rank);
    const char *name = arena_format(slice->scratch, loader->error, "%s.tensor.swp", id);
    const struct folder *folder =
        relative && name ? folder_open_relative(slice->folder, relative, slice->scratch, loader->error)
                         : NULL;
    if (!folder)
        return NULL;
    const char *path = folder_file(folder, name);
    if (!path || !path_is_safe_to_serve(path)) {
        format_missing_file(folder, name, loader->error);
        return NULL;
    }
    const struct file *file = file_open_to_serve(loader->files, path, loader->error);
    return file ? array_blob(&(struct blob){ .file = file, .size = file->size }, dtype, loader->arena,
                             loader->error)
                : NULL;
}

const struct array *zero_read_part(struct slice *slice, size_t rank, const struct value *value)
{
    struct loader *loader = slice->loader;
    struct stored_tensor stored;
    if (!torch_tensor_parse(value, &stored, loader->error))
        return NULL;
    const char *id = value_text(torch_tensor_attribute(value, "ds_id"));
    if (id && !shape_count(&stored.shape) && folder_subfolder(slice->folder, "offloaded_tensors"))
        return read_swapped(slice, rank, id, stored.dtype);
    return array_stored(&stored, loader->arena, loader->error);
}

/* The first stage 1 has a list of chunks where later ones have a tensor. Chunk c of rank r is chunk
 * c * ranks + r of the buffer, so one index serves both. */
static bool read_parts(struct slice *slice, size_t rank, const struct value *state, size_t flat)
{
    const struct value *masters = value_at(masters_of(state), flat);
    array_list *parts = &slice->optimizer.parts[flat];
    struct error *error = slice->loader->error;
    size_t chunks = value_is_list(masters) ? value_length(masters) : 1, ranks = slice->optimizer.ranks;
    if (!chunks || (slice->is_stage3 && value_is_list(masters)))
        return error_set(error, ERROR_CORRUPT, "is a list where a tensor should be");
    if (rank == 0) {
        if (!format_check_pieces(chunks * ranks * slice->optimizer.flat_count, error))
            return false;
        parts->count = parts->capacity = chunks * ranks;
        if (!(parts->items = arena_array(slice->scratch, parts->count, sizeof *parts->items, error)))
            return false;
    }
    if (chunks * ranks != parts->count)
        return error_set(error, ERROR_CORRUPT, "is cut otherwise than in the first rank's file");
    for (size_t c = 0; c < chunks; c++) {
        const struct array *part =
            zero_read_part(slice, rank, value_is_list(masters) ? value_at(masters, c) : masters);
        if (!part || part->shape.rank != 1)
            return part && error_set(error, ERROR_CORRUPT, "is not flat");
        parts->items[c * ranks + rank] = part;
        if (!zero_keep_state(slice, rank, part, zero_state_of(slice, inner_of(state), flat, c)))
            return false;
    }
    return true;
}

static bool read_mapping(struct slice *slice, const struct value *mapping, slot_list *slots)
{
    struct error *error = slice->loader->error;
    for (size_t i = 0; i < value_pairs(mapping); i++) {
        struct slot slot = { .name = name_unwrap(value_text(value_key(mapping, i)), slice->scratch, error) };
        if (!slot.name ||
            !shape_append(&slot.shape, value_integer(value_get(value_item(mapping, i), "numel"), -1), error))
            return false;
        if (slots->count) {
            struct slot *last = &slots->items[slots->count - 1];
            slot.start = last->start + last->shape.dims[0];
            if (text_equals(last->name, slot.name)) {
                last->shape.dims[0] += slot.shape.dims[0];
                continue;
            }
        }
        if (!vector_push(slice->scratch, slots, slot, error))
            return false;
    }
    return true;
}

static bool visit_rank(void *context, size_t rank, const struct torch_file *file, struct error *error)
{
    struct slice *slice = context;
    struct zero_optimizer *optimizer = &slice->optimizer;
    if (!zero_check_file_name(file, error) || !check_same_save(slice, file->root, error))
        return false;
    const struct value *state = value_get(file->root, "optimizer_state_dict");
    const struct value *mappings = zero_param_shapes(slice) ? NULL : value_get(state, "param_slice_mappings");
    for (size_t flat = 0; flat < optimizer->flat_count; flat++)
        if (!read_parts(slice, rank, state, flat) ||
            !read_mapping(slice, value_at(mappings, flat), &optimizer->mapped[flat]))
            return error_prefix(error, "flat buffer %zu", flat);
    return true;
}

/* A file that was written to a stream does not record its name. */
static bool check_copies(struct slice *slice)
{
    struct loader *loader = slice->loader;
    const struct zero_optimizer *optimizer = &slice->optimizer;
    rank_trace_list traces = { 0 };
    if (optimizer->first.saved_as || !optimizer->flat_count || optimizer->parts[0].count != optimizer->ranks)
        return true;
    vector_each (part, &optimizer->parts[0]) {
        struct rank_trace trace = { .file = array_origin_file(*part, 0) };
        if (trace.file && !(array_fingerprint(*part, loader->read, &trace.fingerprint, loader->error) &&
                            vector_push(slice->scratch, &traces, trace, loader->error)))
            return false;
    }
    return rank_traces_check_copies(&traces, loader->error);
}

bool zero_read_optimizer(struct slice *slice)
{
    struct loader *loader = slice->loader;
    struct zero_optimizer *optimizer = &slice->optimizer;
    const char *path = zero_lowest_rank_file(slice, RANK_OPTIMIZER_FILE);
    if (!path)
        return true;
    if (!torch_file_open(&optimizer->first, loader->files, path, slice->scratch, loader->error))
        return false;
    optimizer->state = value_get(optimizer->first.root, "optimizer_state_dict");
    optimizer->inner = inner_of(optimizer->state);
    optimizer->ranks = (uint64_t)count_ranks(slice, optimizer->state);
    optimizer->flat_count = value_length(masters_of(optimizer->state));
    if (!masters_of(optimizer->state))
        return error_set(loader->error, ERROR_UNSUPPORTED,
                         "%s: holds no master weights in a layout that ckptfs knows", path);

    text_list paths;
    return zero_rank_files(slice, RANK_OPTIMIZER_FILE, optimizer->ranks, &paths) &&
           (optimizer->parts = arena_array(slice->scratch, optimizer->flat_count, sizeof *optimizer->parts,
                                           loader->error)) &&
           (optimizer->mapped = arena_array(slice->scratch, optimizer->flat_count, sizeof *optimizer->mapped,
                                            loader->error)) &&
           torch_files_visit(loader->files, &paths, visit_rank, slice, loader->error) && check_copies(slice);
}

bool zero_add_groups(struct slice *slice, const struct value *inner, size_t count)
{
    struct catalog *catalog = slice->state->catalog;
    while (catalog->groups.count < max_u64(count, groups_count(inner)))
        if (!groups_add(catalog, groups_at(inner, catalog->groups.count), slice->loader->error))
            return false;
    return true;
}

bool zero_find_sub_groups(struct slice *slice, int **groups)
{
    const struct zero_optimizer *optimizer = &slice->optimizer;
    size_t listed = 0;
    if (!(*groups =
              arena_array(slice->scratch, optimizer->flat_count, sizeof **groups, slice->loader->error)))
        return false;
    for (size_t group = 0; group < groups_count(optimizer->inner); group++) {
        const struct value *flats = value_get(groups_at(optimizer->inner, group), "params");
        for (size_t i = 0; i < value_length(flats); i++) {
            uint64_t flat = (uint64_t)value_integer(value_at(flats, i), -1);
            if (flat < optimizer->flat_count) {
                (*groups)[flat] = (int)group;
                listed++;
            }
        }
    }
    if (listed == optimizer->flat_count)
        return zero_add_groups(slice, optimizer->inner, 0);
    for (size_t flat = 0; flat < optimizer->flat_count; flat++)
        (*groups)[flat] = NO_GROUP;
    return true;
}
