/* Checkpoints that are one file: a gathered FSDP state dict, Lightning's .ckpt, or a script's own. */
#include "format/pytorch/whole_file.h"

#include "base/text.h"
#include "container/safetensors.h"
#include "container/torch_file.h"
#include "container/torch_tensor.h"
#include "format/groups.h"
#include "format/optimizer_state.h"
#include "format/pytorch/nested_state.h"
#include "format/pytorch/rank_family.h"
#include "format/pytorch/rank_files.h"

static bool add_safetensors(struct state_dict *state, const char *path)
{
    struct loader *loader = state->loader;
    struct safetensors header;
    if (!safetensors_open_path(&header, loader->files, path, state->scratch, loader->error))
        return false;
    vector_each (entry, &header.entries) {
        if (entry->is_slice && !shape_equals(&entry->corner, &(struct shape){ .rank = entry->corner.rank }))
            return error_set(loader->error, ERROR_UNSUPPORTED, "%s: holds only a slice of %s", path,
                             entry->name);
        if (!catalog_add(state->catalog, name_unwrap(entry->name, state->scratch, loader->error),
                         array_stored(&entry->tensor, loader->arena, loader->error), loader->error))
            return error_prefix(loader->error, "%s", path);
    }
    return true;
}

bool whole_file_add(struct state_dict *state, const char *path)
{
    struct loader *loader = state->loader;
    struct torch_file file;
    if (text_ends_with(path, ".safetensors"))
        return add_safetensors(state, path);
    return torch_file_open(&file, loader->files, path, state->scratch, loader->error) &&
           (state_dict_add_all(state, "", file.root) || error_prefix(loader->error, "%s", path));
}

/* accelerate saves the optimizer beside the model. The weights do not depend on it. */
static const struct value *find_optimizer(struct state_dict *state, const struct folder *folder,
                                          const struct value *root)
{
    struct torch_file file;
    struct error ignored;
    const char *path = folder_file(folder->whole, "optimizer.bin");
    const struct value *optimizer = nested_find_optimizer(root);
    return !optimizer && path && torch_file_open(&file, state->loader->files, path, state->scratch, &ignored)
               ? file.root
               : optimizer;
}

/* `is_one_of_many`: the folder has others named like it, and the user did not pick this one. */
static bool load_file(struct loader *loader, const struct folder *folder, const struct folder_entry *entry,
                      bool is_one_of_many)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct state_dict state = { .loader = loader, .catalog = loader->catalog, .scratch = &scratch };
    struct torch_file file = { 0 };
    struct found_model model = { 0 };
    bool is_safetensors = text_ends_with(entry->name, ".safetensors");
    if (!is_safetensors && !torch_file_open(&file, loader->files, entry->path, &scratch, loader->error))
        return false;
    if (!is_safetensors && !nested_find_model(loader, file.root, &scratch, &model))
        return error_prefix(loader->error, "%s", entry->path);
    vector_each (each, &model.entries)
        if (torch_is_wrapper(each->value))
            return rank_files_load(loader, folder->whole, entry->name);
    if (is_one_of_many) {
        error_set(
            loader->error, ERROR_UNSUPPORTED,
            "%s: has several files like %s, and they do not say whether they are steps, copies or slices",
            folder->path, entry->name);
        return error_hint(loader->error, "If each holds a whole model, name the one you want.");
    }
    if (!loader->catalog->format)
        loader->catalog->format = is_safetensors ? "safetensors" : "PyTorch file";
    if (is_safetensors)
        return add_safetensors(&state, entry->path);

    vector_each (each, &model.entries)
        if (!state_dict_add(&state, each->name, each->value))
            return error_prefix(loader->error, "%s", entry->path);
    loader->catalog->step = nested_find_step(file.root);
    const struct value *optimizer = find_optimizer(&state, folder, file.root);
    return nested_note_others(loader, &model) &&
           state_dict_read_modules(loader->catalog, model.dict, loader->error) &&
           groups_read_named(loader, optimizer) &&
           (!loader->wants_state ||
            optimizer_state_excuse(
                loader, optimizer_state_read_named(loader, optimizer, format_plain_tensor, loader)));
}

static bool probe_fsdp_full(const struct folder *folder)
{
    return folder_file(folder, "pytorch_model_fsdp.bin") != NULL;
}

static bool load_fsdp_full(struct loader *loader, const struct folder *folder)
{
    loader->catalog->format = "FSDP full state dict";
    return load_file(loader, folder, folder_match(folder, "pytorch_model_fsdp.bin"), false);
}

const struct format fsdp_full_format = { probe_fsdp_full, load_fsdp_full, "pytorch_model_fsdp.bin", true };

static bool may_hold_weights(const struct folder *folder, const struct folder_entry *entry)
{
    static const char *const kinds[] = { "*.safetensors", "*.pt",      "*.pth", "*.bin",
                                         "*.ckpt",        "*.pth.tar", NULL };
    static const char *const training_state[] = {
        "*optim*",        "*scheduler*",   "*rng_state*", "random_states*", "scaler*",
        "training_args*", "extra_state*",  "data.pt",     "*loader*",       "sampler*",
        "meta.pt",        "*train_state*", NULL
    };
    bool is_chosen = folder != folder->whole;
    return !entry->is_folder && (is_chosen || (text_match_any(entry->name, kinds) &&
                                               !text_match_any(entry->name, training_state)));
}

static bool probe_single_file(const struct folder *folder)
{
    vector_each (entry, &folder->entries)
        if (may_hold_weights(folder, entry))
            return true;
    return false;
}

static bool load_single_file(struct loader *loader, const struct folder *folder)
{
    static const char *const side_files[] = { "args*",    "config*", "meta*",  "stat*s.*", "train*_state*",
                                              "metrics*", "step*",   "extra*", NULL };
    const struct folder_entry *first = NULL;
    const char *family = NULL;
    char choices[256] = "";
    size_t count = 0, in_family = 0;
    bool has_model = false; /* a file that says so beats one of arguments or statistics */
    vector_each (entry, &folder->entries)
        has_model |= may_hold_weights(folder, entry) && text_match(entry->name, "*model*", NULL);
    vector_each (entry, &folder->entries) {
        if (!may_hold_weights(folder, entry) || (has_model && text_match_any(entry->name, side_files)))
            continue;
        if (!first && !(family = rank_family_pattern((first = entry)->name, loader->arena, loader->error)))
            return false;
        text_append_item(choices, sizeof choices, entry->name);
        in_family += text_match(entry->name, family, NULL);
        count++;
    }
    if (first && in_family == count)
        return load_file(loader, folder, first, count > 1);
    error_set(loader->error, ERROR_UNSUPPORTED, "%s: has several files that may hold the model",
              folder->path);
    return error_hint(loader->error, "Name one of them: %s", choices);
}

const struct format single_file_format = { probe_single_file, load_single_file,
                                           "any other .safetensors, .pt, .pth, .bin or .ckpt file", true };
