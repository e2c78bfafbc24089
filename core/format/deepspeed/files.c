/* DeepSpeed's file names, and the evidence that a file belongs where it lies. */
#include "format/deepspeed/zero.h"

#include "base/parallel.h"
#include "base/text.h"
#include "container/torch_tensor.h"
#include "container/zip.h"
#include "io/path.h"

#include <stdio.h>
#include <string.h>

static const char *const rank_patterns[][4] = {
    [RANK_MODEL_FILE] = { "zero_pp_rank_#_mp_rank_#_model_states.pt" },
    [RANK_OPTIMIZER_FILE] = { "zero_pp_rank_#_mp_rank_#_optim_states.pt",
                              "bf16_zero_pp_rank_#_mp_rank_#_optim_states.pt",
                              "zero_pp_rank_#_mp_rank_#optim_states.pt" },
};

static bool parse_rank_file(const struct folder_entry *entry, enum rank_file kind, uint64_t slice,
                            uint64_t *rank)
{
    uint64_t numbers[2];
    for (const char *const *pattern = rank_patterns[kind]; *pattern && !entry->is_folder; pattern++)
        if (text_match(entry->name, *pattern, numbers) && numbers[1] == slice) {
            *rank = numbers[0];
            return true;
        }
    return false;
}

static const char *lowest_rank_file(const struct folder *folder, enum rank_file kind, uint64_t slice)
{
    uint64_t rank;
    vector_each (entry, &folder->entries)
        if (parse_rank_file(entry, kind, slice, &rank))
            return entry->path;
    return NULL;
}

const char *zero_lowest_rank_file(const struct slice *slice, enum rank_file kind)
{
    return lowest_rank_file(slice->folder, kind, slice->index);
}

const char *zero_model_file(const struct folder *folder, uint64_t slice, bool *is_stage3)
{
    char name[64];
    snprintf(name, sizeof name, "mp_rank_%02" PRIu64 "_model_states.pt", slice);
    const char *partitioned = lowest_rank_file(folder, RANK_MODEL_FILE, slice);
    *is_stage3 = partitioned != NULL;
    return partitioned ? partitioned : folder_file(folder, name);
}

const char *zero_any_model_file(const struct folder *folder)
{
    const struct folder_entry *entry = folder_match(folder, rank_patterns[RANK_MODEL_FILE][0]);
    entry = entry ? entry : folder_match(folder, "mp_rank_#_model_states.pt");
    return entry ? entry->path : NULL;
}

static bool report_missing(const struct slice *slice, enum rank_file kind, uint64_t rank, uint64_t ranks)
{
    bool is_optimizer = kind == RANK_OPTIMIZER_FILE;
    const char *prefix = is_optimizer && folder_match(slice->folder, "bf16_zero_*") ? "bf16_" : "";
    const char *name = arena_format(slice->scratch, slice->loader->error,
                                    "%szero_pp_rank_%" PRIu64 "_mp_rank_%02" PRIu64 "_%s_states.pt", prefix,
                                    rank, slice->index, is_optimizer ? "optim" : "model");
    return format_missing_rank(slice->loader, slice->folder, rank, ranks, name);
}

bool zero_rank_files(const struct slice *slice, enum rank_file kind, uint64_t ranks, text_list *paths)
{
    struct error *error = slice->loader->error;
    if (!format_check_ranks(slice->loader, slice->folder, (int64_t)ranks) ||
        !(paths->items = arena_array(slice->scratch, ranks, sizeof *paths->items, error)))
        return false;
    paths->count = paths->capacity = ranks;
    uint64_t rank;
    vector_each (entry, &slice->folder->entries) {
        if (!parse_rank_file(entry, kind, slice->index, &rank))
            continue;
        if (rank >= ranks || paths->items[rank]) {
            error_set(error, ERROR_CORRUPT, "%s: does not belong to this checkpoint of %" PRIu64 " ranks",
                      entry->path, ranks);
            return error_hint(error, "Two saves share this folder. Move the files of the older one away.");
        }
        paths->items[rank] = entry->path;
    }
    for (rank = 0; rank < ranks; rank++)
        if (!paths->items[rank])
            return report_missing(slice, kind, rank, ranks);
    return true;
}

bool zero_check_file_name(const struct torch_file *file, struct error *error)
{
    const char *rest = file->saved_as ? text_after(path_name(file->file->path), file->saved_as) : NULL;
    static const char *const placed[] = { "*mp_rank_#*_states", "layer_#-*model_states", NULL };
    if (!text_match_any(file->saved_as, placed) || text_equals(rest, ".pt"))
        return true;
    error_set(error, ERROR_CORRUPT, "was saved as %s.pt", file->saved_as);
    return error_hint(
        error, "Its place in the model goes by its name. Give each file the name that it was saved under.");
}

bool zero_check_same(const struct value *value, const struct value *first, const char *what,
                     struct error *error)
{
    double number, first_number;
    bool are_numbers = torch_number(value, &number) && torch_number(first, &first_number);
    if (are_numbers
            ? !(number < first_number || number > first_number)
            : !value_text(value) || !value_text(first) || text_equals(value_text(value), value_text(first)))
        return true;
    error_set(error, ERROR_CORRUPT, "is from another step or run than the first rank's file: its %s differs",
              what);
    return format_hint_one_save(error);
}

bool zero_check_same_keys(const struct value *dict, const struct value *first, const struct zero_key *keys,
                          struct error *error)
{
    for (; keys->key; keys++)
        if (!zero_check_same(value_get(dict, keys->key), value_get(first, keys->key), keys->what, error))
            return false;
    return true;
}

bool zero_check_same_model(const struct value *root, const struct value *first, struct error *error)
{
    static const struct zero_key keys[] = { { "global_steps", "step" },
                                            { "dp_world_size", "number of ranks" },
                                            { "mp_world_size", "number of slices" },
                                            { "ds_version", "DeepSpeed version" },
                                            { 0 } };
    return zero_check_same_keys(root, first, keys, error);
}

struct pickle_survey {
    struct file_set *files;
    const text_list *paths;
    uint64_t *digests; /* 0 for a file that must be parsed */
};

static bool survey_pickle(void *context, size_t index, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    const struct pickle_survey *survey = context;
    const struct file *file = file_open(survey->files, survey->paths->items[index], error);
    const struct zip_member *pickle = file ? zip_first_member(file, &scratch, error) : NULL;
    char *slash = pickle ? strchr(pickle->name, '/') : NULL;
    if (!slash || !text_equals(slash, "/data.pkl") || !pickle->crc)
        return true;
    *slash = '\0';
    if (zero_check_file_name(&(struct torch_file){ .file = file, .saved_as = pickle->name }, error))
        survey->digests[index] = pickle->size << 32 | pickle->crc;
    return true;
}

bool zero_drop_repeated_pickles(const struct slice *slice, text_list *paths)
{
    struct error *error = slice->loader->error;
    struct pickle_survey survey = { slice->loader->files, paths,
                                    arena_array(slice->scratch, paths->count, sizeof(uint64_t), error) };
    struct map seen = { 0 };
    size_t kept = 0;
    if (!survey.digests || !parallel_run(paths->count, IO_THREADS, survey_pickle, &survey, error))
        return false;
    for (size_t i = 0; i < paths->count; i++) {
        const char *digest = arena_format(slice->scratch, error, "%" PRIx64, survey.digests[i]);
        if (digest && survey.digests[i] && map_get(&seen, digest))
            continue;
        if (!digest || !map_put(&seen, slice->scratch, digest, digest, error))
            return false;
        paths->items[kept++] = paths->items[i];
    }
    paths->count = kept;
    return true;
}

bool zero_version_is_before(const struct slice *slice, unsigned minor, unsigned patch)
{
    /* The first releases recorded no version. */
    const char *version = value_text(value_get(slice->model.root, "ds_version"));
    uint64_t parts[3];
    if (!text_match(version, "#.#.#*", parts))
        return !version;
    return parts[0] == 0 && (parts[1] < minor || (parts[1] == minor && parts[2] < patch));
}
