/* An optimizer saved as one file per rank. accelerate's is keyed by name. verl's has every parameter in one
 * group, by position; under FSDP1 its moments are plain shards, of parameters or of whole flattened units. */
#include "format/pytorch/rank_merger.h"

#include "base/parallel.h"
#include "base/text.h"
#include "catalog/parameter_state.h"
#include "container/json.h"
#include "container/torch_file.h"
#include "container/torch_tensor.h"
#include "format/groups.h"
#include "format/optimizer_state.h"
#include "format/replicas.h"

#include <ctype.h>
#include <string.h>

/* One moment of one entry of the optimizer's state. */
struct saved_moment {
    const char *name, *key; /* `name` is "ENTRY KEY" */
    const tensor_list *members;
    array_list plain_shards;
    int64_t step;
    const struct file *step_file; /* NULL until a rank gives a step */
};

struct reader {
    struct late_state late;
    struct loader *loader;
    struct arena *scratch;
    struct rank_merger merger;
    VECTOR(tensor_list) positions; /* the tensors behind each, in order; empty if the state has names */
    VECTOR(struct saved_moment *) moments;
    struct map by_name;
};

static const tensor_list *find_members(struct reader *reader, const struct value *key)
{
    struct error *error = reader->loader->error;
    uint64_t position = (uint64_t)value_integer(key, -1);
    if (position < reader->positions.count)
        return &reader->positions.items[position];
    struct tensor *tensor =
        value_text(key) ? groups_find_parameter(reader->loader->catalog, value_text(key), reader->scratch)
                        : NULL;
    if (!tensor)
        return error_null(error, ERROR_UNSUPPORTED, "has state for a parameter that the model lacks");
    tensor_list *one = arena_new(reader->scratch, tensor_list, error);
    return one && vector_push(reader->scratch, one, tensor, error) ? one : NULL;
}

static struct saved_moment *find_moment(struct reader *reader, const struct value *entry, const char *key)
{
    struct error *error = reader->loader->error;
    const char *name =
        value_text(entry)
            ? arena_format(reader->scratch, error, "%s %s", value_text(entry), key)
            : arena_format(reader->scratch, error, "%" PRId64 " %s", value_integer(entry, -1), key);
    struct saved_moment *moment = name ? map_get(&reader->by_name, name) : NULL;
    if (moment || !name)
        return moment;
    struct saved_moment found = { .name = name,
                                  .key = name + strlen(name) - strlen(key),
                                  .members = find_members(reader, entry),
                                  .step = NO_STEP };
    return found.members && (moment = arena_copy(reader->scratch, &found, sizeof found, error)) &&
                   map_put(&reader->by_name, reader->scratch, name, moment, error) &&
                   vector_push(reader->scratch, &reader->moments, moment, error)
               ? moment
               : NULL;
}

static bool add_shard(struct reader *reader, size_t rank, struct saved_moment *moment,
                      const struct value *value)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct sharded_tensor local;
    if (torch_is_wrapper(value))
        return rank_merger_add(&reader->merger, rank, &(struct state_entry){ moment->name, value }, &local,
                               &scratch);
    const struct array *shard = format_plain_tensor(reader->loader, value);
    return shard && vector_push(reader->scratch, &moment->plain_shards, shard, reader->loader->error);
}

/* State that mixes two steps is of no use. */
static bool take_step(struct reader *reader, struct saved_moment *moment, int64_t step,
                      const struct file *file)
{
    if (step == NO_STEP)
        return true;
    if (moment->step_file && moment->step != step)
        return error_set(reader->loader->error, ERROR_CORRUPT,
                         "the state of %s is from step %" PRId64 ", but from step %" PRId64 " in %s",
                         moment->members->items[0]->name, step, moment->step, moment->step_file->path);
    moment->step = step;
    moment->step_file = file;
    return true;
}

static bool visit_rank(void *context, size_t rank, const struct torch_file *file, struct error *error)
{
    struct reader *reader = context;
    const struct value *states = value_get(file->root, "state");
    for (size_t i = 0; i < value_pairs(states); i++) {
        const struct value *state = value_item(states, i);
        double number;
        int64_t step = torch_number(value_get(state, "step"), &number) ? step_from_number(number) : NO_STEP;
        for (size_t k = 0; k < value_pairs(state); k++) {
            const char *key = value_text(value_key(state, k));
            if (!key || text_equals(key, "step") || !torch_is_tensor(value_item(state, k)))
                continue;
            struct saved_moment *moment = find_moment(reader, value_key(states, i), key);
            if (!moment || !add_shard(reader, rank, moment, value_item(state, k)))
                return error_prefix(error, "%s", key);
            if (!take_step(reader, moment, step, file->file))
                return false;
        }
    }
    return true;
}

/* Plain shards are one sharding group's in rank order, and then perhaps its replicas'. */
static bool holds_exactly(const array_list *shards, uint64_t count)
{
    uint64_t total = 0;
    for (size_t taken = 1; taken <= shards->count; taken++) {
        total += shards->items[taken - 1]->count;
        bool is_padded = shards->count % taken == 0 && total == taken * divide_up(count, taken);
        if (total == count || is_padded)
            return true;
    }
    return false;
}

static bool keep_replicas(struct reader *reader, const struct saved_moment *moment, uint64_t count)
{
    const array_list *shards = &moment->plain_shards;
    array_list originals = { 0 };
    uint64_t total = 0, copies = 0;
    /* A shard of a smaller tensor may be nothing but padding. */
    if (!reader->loader->keeps_evidence || count < shards->count * shards->count)
        return true;
    vector_each (shard, shards) {
        if (!(*shard)->count)
            continue;
        bool is_kept =
            total < count || !originals.count
                ? vector_push(reader->scratch, &originals, *shard, reader->loader->error)
                : replicas_add(reader->loader,
                               (struct replica){ moment->name, originals.items[copies++ % originals.count],
                                                 *shard, false });
        if (!is_kept)
            return false;
        total += (*shard)->count;
    }
    return true;
}

static const struct array *join_moment(struct reader *reader, const struct saved_moment *moment,
                                       size_t *members)
{
    struct loader *loader = reader->loader;
    const struct tensor *merged = catalog_find(reader->merger.state.catalog, moment->name);
    const array_list *shards = &moment->plain_shards;
    uint64_t count = 0;
    *members = moment->members->count;
    if (merged)
        return merged->values;
    vector_each (member, moment->members)
        count += (*member)->values->count;
    if (*members == 1 && shape_equals(&shards->items[0]->shape, &moment->members->items[0]->values->shape))
        return keep_replicas(reader, moment, count) ? shards->items[0] : NULL;
    /* FSDP1 saves a tied head as if it were a parameter of its own, but flattens it only once. */
    const struct tensor *last = moment->members->items[*members - 1];
    if (!holds_exactly(shards, count) && *members > 1 && text_ends_with(last->name, "lm_head.weight")) {
        count -= last->values->count;
        --*members;
    }
    if (!holds_exactly(shards, count))
        return error_null(loader->error, ERROR_UNSUPPORTED,
                          "the optimizer's shards of %s do not add up to it",
                          moment->members->items[0]->name);
    if (!keep_replicas(reader, moment, count))
        return NULL;
    return array_concat(shards->items, shards->count, 0, loader->arena, loader->error);
}

static bool attach(struct reader *reader, const struct saved_moment *moment)
{
    struct loader *loader = reader->loader;
    size_t members;
    const struct array *whole = join_moment(reader, moment, &members);
    bool is_flat = whole && whole->shape.rank == 1;
    for (uint64_t i = 0, start = 0; whole && i < members; i++) {
        struct tensor *tensor = moment->members->items[i];
        const struct array *values =
            is_flat ? array_range(whole, start, &tensor->values->shape, loader->arena, loader->error) : whole;
        if (!tensor_add_moment(tensor, moment->key, values, loader->arena, loader->error))
            return false;
        tensor->state->step = moment->step;
        start += values->count;
    }
    return whole != NULL;
}

static bool read_state(struct reader *reader)
{
    struct loader *loader = reader->loader;
    reader->merger.state = (struct state_dict){ .loader = loader,
                                                .catalog = catalog_new(loader->arena, loader->error),
                                                .scratch = reader->scratch };
    if (!reader->merger.state.catalog ||
        !torch_files_visit(loader->files, &reader->merger.family.paths, visit_rank, reader, loader->error) ||
        !rank_merger_finish(&reader->merger))
        return false;
    vector_each (moment, &reader->moments)
        if (!attach(reader, *moment))
            return false;
    return true;
}

static bool read_late_state(const struct late_state *late, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct reader reader = *(const struct reader *)late;
    struct loader loader = *reader.loader;
    loader.error = error;
    reader.loader = &loader;
    reader.scratch = &scratch;
    vector_each (tensor, &loader.catalog->tensors)
        (*tensor)->state = NULL; /* of a try that ran out of memory */
    return optimizer_state_excuse(&loader, read_state(&reader));
}

static bool open_file(void *context, size_t index, struct error *error)
{
    const struct reader *reader = context;
    return file_open(reader->loader->files, reader->merger.family.paths.items[index], error) != NULL;
}

/* The optimizer's files take longer to parse than the model's, and few mounts ever show them. They are opened
 * now, to be of the same save. */
static bool put_off_state(struct reader *reader)
{
    struct loader *loader = reader->loader;
    struct catalog *as_read = catalog_copy(loader->catalog, loader->error);
    struct reader *kept = as_read ? arena_copy(loader->arena, reader, sizeof *reader, loader->error) : NULL;
    if (!kept || !(kept->loader = arena_copy(loader->arena, loader, sizeof *loader, loader->error)) ||
        !parallel_run(reader->merger.family.paths.count, IO_THREADS, open_file, reader, loader->error))
        return false;
    vector_each (position, &kept->positions)
        vector_each (member, position)
            *member = catalog_find(as_read, (*member)->name);
    kept->late = (struct late_state){ read_late_state, kept->loader->catalog = as_read };
    loader->catalog->late_state = &kept->late;
    return true;
}

static bool find_state(struct reader *reader, const struct rank_merger *model, const char *name)
{
    struct loader *loader = reader->loader;
    return rank_family_list(&reader->merger.family, loader, model->family.folder, name,
                            model->family.paths.count, loader->arena) &&
           (loader->keeps_evidence ? read_state(reader) : put_off_state(reader));
}

/* The length of a name up to and with its first number, which is a layer's; 0 if it has none. */
static size_t layer_prefix(const char *name)
{
    for (const char *dot = strchr(name, '.'); dot; dot = strchr(dot + 1, '.'))
        if (isdigit((unsigned char)dot[1]))
            return (size_t)(dot + 1 - name) + strcspn(dot + 1, ".");
    return 0;
}

/* With `are_units`, as verl wraps by default: the root first, then each layer. */
static bool list_positions(struct reader *reader, const struct rank_merger *model, bool are_units)
{
    struct error *error = reader->loader->error;
    const char *layer = "";
    reader->positions.count = 0;
    if (are_units && !vector_push(reader->loader->arena, &reader->positions, (tensor_list){ 0 }, error))
        return false;
    vector_each (pieces, &model->sharded) {
        struct tensor *tensor = (*pieces)->tensor;
        size_t size = layer_prefix(tensor->name);
        if (tensor->tied_to)
            continue;
        bool is_new = !are_units || (size && strncmp(tensor->name, layer, size + 1) != 0);
        layer = size ? tensor->name : layer;
        if ((is_new && !vector_push(reader->loader->arena, &reader->positions, (tensor_list){ 0 }, error)) ||
            !vector_push(reader->loader->arena,
                         &reader->positions.items[are_units && !size ? 0 : reader->positions.count - 1],
                         tensor, error))
            return false;
    }
    return true;
}

static bool read_verl(struct reader *reader, const struct rank_merger *model, const struct value *optimizer,
                      const char *name)
{
    struct loader *loader = reader->loader;
    struct error ignored;
    const char *path = folder_file(model->family.folder, "fsdp_config.json");
    CLEANUP(json_free) cJSON *config = path ? json_load(loader->files, path, &ignored) : NULL;
    bool is_fsdp1 = json_integer(json_get(config, "FSDP_version"), 0) == 1;
    size_t listed = value_length(value_get(groups_at(optimizer, 0), "params"));
    if (!list_positions(reader, model, false))
        return false;
    bool has_tied_head = is_fsdp1 && reader->positions.items && listed + 1 == reader->positions.count &&
                         text_ends_with(reader->positions.items[listed].items[0]->name, "lm_head.weight");
    reader->positions.count -= has_tied_head;
    if (is_fsdp1 && listed != reader->positions.count && !list_positions(reader, model, true))
        return false;

    bool are_known = groups_count(optimizer) == 1 && listed == reader->positions.count && listed &&
                     reader->positions.items && reader->positions.items[0].count;
    if (groups_count(optimizer) == 1 && (are_known || is_fsdp1)) {
        vector_each (pieces, &model->sharded)
            (*pieces)->tensor->group = 0;
        if (!groups_add(loader->catalog, groups_at(optimizer, 0), loader->error))
            return false;
    }
    return !loader->wants_state ||
           optimizer_state_excuse(
               loader,
               are_known
                   ? find_state(reader, model, name)
                   : error_set(loader->error, ERROR_UNSUPPORTED,
                               "%s lists parameters by position, and they are not the model's or its layers'",
                               name));
}

bool rank_optimizer_read(const struct rank_merger *model)
{
    struct loader *loader = model->state.loader;
    struct reader reader = { .loader = loader, .scratch = model->state.scratch };
    const struct folder_entry *verl = folder_match(model->family.folder, "optim_world_size_#_rank_#.pt");
    const struct folder_entry *entry =
        verl ? verl : folder_match(model->family.folder, "optimizer_0_rank#.bin");
    struct torch_file first;
    if (!entry || !torch_file_open(&first, loader->files, entry->path, reader.scratch, loader->error))
        return !entry || optimizer_state_excuse(loader, false);
    if (verl)
        return read_verl(&reader, model, first.root, entry->name);
    return groups_read_named(loader, first.root) &&
           (!loader->wants_state || optimizer_state_excuse(loader, find_state(&reader, model, entry->name)));
}
