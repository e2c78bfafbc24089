#include "format/locate.h"

#include "base/text.h"
#include "format/run.h"
#include "io/path.h"

#include <ctype.h>
#include <errno.h>
#include <string.h>
#include <unistd.h>

enum { MAX_LEVELS = 6, MAX_WORD_BYTES = 4096 };

struct walker {
    const char *tag, *key; /* each NULL once it has been used */
    bool stops_at_run;
    struct location *location;
    struct file_set *files;
    struct arena *arena;
    struct error *error;
};

const char *locate_read_word(const char *path, struct file_set *files, struct arena *arena,
                             struct error *error)
{
    const struct file *file = file_open_to_serve(files, path, error);
    char *text = file ? file_load(file, 0, min_u64(file->size, MAX_WORD_BYTES), arena, error) : NULL;
    if (!text)
        return NULL;
    if (strlen(text) < min_u64(file->size, MAX_WORD_BYTES)) {
        error_set(error, ERROR_CORRUPT, "%s: is not a line of UTF-8 text", path);
        error_hint(error, "Save it again as UTF-8, or pick a checkpoint with --tag.");
        return NULL;
    }
    text += text_after(text, "\xEF\xBB\xBF") ? 3 : 0;
    text += strspn(text, " \t\r\n");
    for (char *end = text + strlen(text); end > text && (isspace((unsigned char)end[-1]) || end[-1] == '/');)
        *--end = '\0';
    return text;
}

static const struct folder *open_child(struct walker *walker, const struct folder *folder, const char *name)
{
    if (!name)
        return NULL;
    return folder_file(folder, name) ? folder_only(folder, name, walker->arena, walker->error)
                                     : folder_open_relative(folder, name, walker->arena, walker->error);
}

static size_t count_checkpoints(const struct folder *folder)
{
    uint64_t step;
    size_t count = 0;
    vector_each (entry, &folder->entries)
        count += run_checkpoint_step(entry, &step);
    return count;
}

/* Leaves `*child` NULL if the folder has no DeepSpeed tags. Tags are any text, so they go by their steps. */
static bool find_newest_tag(struct walker *walker, const struct folder *folder, const struct folder **child,
                            char *names, size_t size)
{
    int64_t newest = NO_STEP, step;
    bool numbered_may_be_tags = true; /* until one is not: a run may have thousands to look into */
    vector_each (entry, &folder->entries) {
        struct error ignored; /* a folder that we may not read is no tag of ours */
        bool is_numbered = run_names_checkpoint(entry);
        if (!entry->is_folder || (is_numbered && !numbered_may_be_tags))
            continue;
        const struct folder *tag = folder_open(entry->path, walker->arena, &ignored);
        if (!tag || !deepspeed_format.probe(tag)) {
            numbered_may_be_tags &= !is_numbered || *child;
            continue;
        }
        if (!deepspeed_read_step(walker->files, tag, &step, walker->error))
            return false;
        text_append_item(names, size, entry->name);
        if (!*child || step > newest) {
            *child = tag;
            newest = step;
        }
    }
    return true;
}

static bool find_deepspeed_tag(struct walker *walker, const struct folder *folder,
                               const struct folder **child)
{
    static const char *const pointers[] = { "latest", "latest_universal" };
    const char *stale = NULL, *stale_word = NULL;
    for (size_t i = 0; i < COUNT_OF(pointers); i++) {
        const char *path = folder_file(folder, pointers[i]);
        const char *word = path ? locate_read_word(path, walker->files, walker->arena, walker->error) : NULL;
        if (path && !word)
            return false;
        if (word && folder_subfolder(folder, path_name(word)))
            return (*child = open_child(walker, folder, path_name(word))) != NULL;
        stale = word && *word ? path : stale;
        stale_word = word && *word ? word : stale_word;
    }
    char names[256] = "";
    if (!stale && folder_file(folder, RUN_TRACKER))
        return true;
    if (!find_newest_tag(walker, folder, child, names, sizeof names))
        return false;
    if (!stale || (!*child && (format_probe(folder) || run_probe(folder))))
        return true;
    error_set(walker->error, ERROR_INCOMPLETE, "%s: names the tag %s, which is not there", stale, stale_word);
    return *names && error_hint(walker->error, "Pick one with --tag: %s", names);
}

static bool find_tagged(struct walker *walker, const struct folder *folder, const struct folder **child)
{
    const char *tag = walker->tag, *name = NULL;
    uint64_t wanted, step;
    char names[256] = "";
    walker->tag = NULL;
    if (folder_subfolder(folder, tag) || (folder_file(folder, tag) && text_ends_with(tag, ".ckpt")))
        name = tag;
    else if (text_equals(tag, "latest"))
        return true;
    else if (text_equals(tag, "best"))
        return (*child = open_child(walker, folder, run_best(folder, walker->arena, walker->error))) != NULL;
    vector_each (entry, &folder->entries) {
        if (!name && text_match(tag, "#", &wanted) && run_checkpoint_step(entry, &step) && step == wanted)
            name = entry->name;
        if (entry->is_folder)
            text_append_item(names, sizeof names, entry->name);
    }
    if (name)
        return (*child = open_child(walker, folder, name)) != NULL;
    walker->location->has_found_nothing = true;
    error_set(walker->error, ERROR_UNSUPPORTED, "%s: has no tag or checkpoint named %s", folder->path, tag);
    return error_hint(walker->error, *names ? "Its folders are: %s" : "Leave --tag out.%s", names);
}

/* The subfolders in which trainers keep the shards. Whole weights beside one may be stale, so these win. */
static bool find_shard_folder(struct walker *walker, const struct folder *folder, const struct folder **child)
{
    static const char *const sure[] = { "pytorch_model_fsdp_0", "actor" }, *const possible[] = { "dist_ckpt",
                                                                                                 "weights",
                                                                                                 "model" };
    if (folder_subfolder(folder, walker->key)) {
        *child = open_child(walker, folder, walker->key);
        walker->key = NULL;
        walker->location->has_used_key = true;
        return *child != NULL;
    }
    for (size_t i = 0; i < COUNT_OF(sure); i++)
        if (folder_subfolder(folder, sure[i]))
            return (*child = open_child(walker, folder, sure[i])) != NULL;
    for (size_t i = 0; i < COUNT_OF(possible) && !*child; i++) {
        const struct folder *candidate =
            folder_subfolder(folder, possible[i]) ? open_child(walker, folder, possible[i]) : NULL;
        const struct format *format = candidate ? format_probe(candidate) : NULL;
        *child = format && !format->is_gathered ? candidate : NULL;
    }
    return true;
}

/* verl, where a bridge saved the model and no state of training was asked for. */
static bool has_only_bridged_weights(struct walker *walker, const struct folder *folder)
{
    if (!folder_file(folder, "transformer_config.json") || !folder_subfolder(folder, "huggingface"))
        return false;
    const struct folder *hub = open_child(walker, folder, "huggingface");
    return hub && hub_format.probe(hub);
}

static bool nothing_found(struct walker *walker, const struct folder *folder)
{
    char found[256] = "", wanted[440];
    vector_each (entry, &folder->entries)
        text_append_item(found, sizeof found, entry->name);
    format_describe_all(wanted, sizeof wanted);
    walker->location->has_found_nothing = true;
    /* Trainer writes its state last, so a folder of that name without it may still be filling. */
    bool may_be_unfinished = walker->location->trail.count > 1 || walker->location->run ||
                             (text_match(path_name(folder->path), "checkpoint-#", NULL) &&
                              !folder_file(folder, "trainer_state.json"));
    error_set(walker->error, may_be_unfinished ? ERROR_INCOMPLETE : ERROR_UNSUPPORTED,
              "%s: is not a checkpoint that ckptfs knows: it holds %s", folder->path,
              *found ? found : "nothing");
    return error_hint(walker->error, "Looked here and in tag folders for: %s.", wanted);
}

/* `is_shown` is false where the user asked for one checkpoint, so that the run is beside the point. */
static bool enter_run(struct walker *walker, const struct folder *run, bool is_shown,
                      const struct folder **child)
{
    if (is_shown)
        walker->location->run = run;
    if (is_shown && walker->stops_at_run)
        return true;
    *child = open_child(walker, run, run_latest(run, walker->files, walker->arena, walker->error));
    return *child != NULL;
}

/* Gives the next folder down, or leaves `*child` NULL where this one holds the weights. */
static bool step_down(struct walker *walker, const struct folder *folder, const struct folder **child)
{
    const struct format *format = format_probe(folder);
    bool had_tag = walker->tag != NULL;
    if (text_equals(walker->tag, "all") && !folder_subfolder(folder, "all") && folder == folder->whole) {
        walker->tag = NULL;
        return enter_run(walker, folder, true, child);
    }
    if (walker->tag &&
        !(format && !format->is_gathered && text_equals(walker->tag, path_name(folder->path))) &&
        !find_tagged(walker, folder, child))
        return false;
    walker->tag = NULL;
    if (*child || (format && !format->is_gathered) || folder != folder->whole)
        return true;
    if (!find_shard_folder(walker, folder, child) || (!*child && !find_deepspeed_tag(walker, folder, child)))
        return false;
    if (!*child && run_probe(folder)) {
        /* Megatron's folder has the shape of a run too, but it is also how one checkpoint is handed around.
         */
        bool is_lone = folder_file(folder, RUN_TRACKER) && count_checkpoints(folder) < 2;
        return enter_run(walker, folder, !had_tag && !is_lone, child);
    }
    if (!*child && !format && folder_subfolder(folder, "sharded"))
        return (*child = open_child(walker, folder, "sharded")) != NULL;
    if (!*child && !format && has_only_bridged_weights(walker, folder))
        return (*child = open_child(walker, folder, "huggingface")) != NULL;
    if (!*child && !format && walker->location->trail.count == 1 && run_probe_logs(folder))
        return enter_run(walker, folder, true, child);
    return *child || format || nothing_found(walker, folder);
}

/* Where the user named an inner folder, the checkpoint's own is the one above. */
static bool add_enclosing_folder(struct walker *walker, const struct folder *folder)
{
    static const char *const inner[] = { "pytorch_model_fsdp_#", "dist_ckpt", "sharded", "weights", NULL };
    if (!deepspeed_format.probe(folder) && !text_match_any(path_name(folder->path), inner))
        return true;
    struct error ignored; /* it may be one that we can pass through but not list */
    const char *path = path_parent(folder->path, walker->arena, walker->error);
    const struct folder *parent = path ? folder_open(path, walker->arena, &ignored) : NULL;
    return path && (!parent || vector_push(walker->arena, &walker->location->trail, parent, walker->error));
}

/* Each other disk may be named at any level, so the longest tail of our path that it has is the match. */
static bool join_other_disk(struct walker *walker, struct folder *shards, const char *other)
{
    const char *root = path_resolve(other, walker->arena, walker->error);
    for (const char *tail = shards->path; root; tail = strchr(tail + 1, '/')) {
        const char *path = tail ? path_join(root, tail + 1, walker->arena, walker->error) : root;
        if (!path || path_is_folder(path) || !tail)
            return path && folder_join(shards, path, walker->arena, walker->error);
    }
    return false;
}

static const struct folder *open_source(struct walker *walker, const char *source)
{
    const char *path = source, *name = NULL;
    if (!path_resolve(source, walker->arena, walker->error)) {
        walker->location->has_found_nothing = access(source, F_OK) != 0 && errno == ENOENT;
        return NULL;
    }
    if (!path_is_folder(source)) {
        /* A file keeps the name that it was given: in the Hugging Face cache, its target has none. */
        name = path_name(source);
        path = name == source ? "." : path_parent(source, walker->arena, walker->error);
    }
    path = path ? path_resolve(path, walker->arena, walker->error) : NULL;
    const struct folder *folder = path ? folder_open(path, walker->arena, walker->error) : NULL;
    if (!folder || !name || text_after(name, "latest"))
        return folder;
    walker->location->is_file = true;
    return folder_only(folder, name, walker->arena, walker->error);
}

bool locate(const struct locate_request *request, struct location *location, struct file_set *files,
            struct arena *arena, struct error *error)
{
    struct walker walker = {
        request->tag, request->key, request->stops_at_run, location, files, arena, error
    };
    *location = (struct location){ 0 };
    const struct folder *folder = open_source(&walker, request->source);
    if (!folder || !add_enclosing_folder(&walker, folder))
        return false;
    for (unsigned level = 0;; level++) {
        const struct folder *child = NULL;
        if (!vector_push(arena, &location->trail, folder->whole, error) ||
            !step_down(&walker, folder, &child))
            return false;
        if (location->run && walker.stops_at_run)
            return true;
        if (!child)
            break;
        if (level == MAX_LEVELS)
            return error_set(error, ERROR_CORRUPT, "%s: its folders lead in a circle", request->source);
        if ((folder == location->run || run_probe(folder)) && !deepspeed_format.probe(child))
            location->trail.count = 0;
        folder = child;
    }
    location->format = format_probe(folder);
    location->shards = location->format->is_gathered ? folder : folder->whole;
    for (size_t i = 0; i < request->also_count; i++)
        if (!join_other_disk(&walker, (struct folder *)folder->whole, request->also[i]))
            return false;
    return true;
}
