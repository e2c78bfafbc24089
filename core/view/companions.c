#include "view/companions.h"

#include "base/text.h"
#include "container/json.h"
#include "io/path.h"

#include <string.h>

enum { MAX_CODE_BYTES = 4 << 20, MAX_IMPORT_DEPTH = 16 };

static const struct {
    const char *const *essential; /* the folder has the set if it has one of these */
    const char *const *others;
    const char *settings; /* the file whose auto_map counts */
} sets[] = {
    [COMPANIONS_TOKENIZER] = { (const char *const[]){ "tokenizer.json", "tokenizer_config.json",
                                                      "tokenizer.model", "vocab.json", "vocab.txt",
                                                      "spiece.model", "tekken.json", NULL },
                               (const char *const[]){ "special_tokens_map.json", "added_tokens.json",
                                                      "merges.txt", "*.model", "*.model.v#", "*.spm",
                                                      "*.tiktoken", "bpe.codes", "dict.txt",
                                                      "normalizer.json", "*_vocab.json",
                                                      "chat_template.jinja", "chat_template.json", NULL },
                               "tokenizer_config.json" },
    [COMPANIONS_PROCESSOR] = { (const char *const[]){ "processor_config.json", "preprocessor_config.json",
                                                      "video_preprocessor_config.json", NULL },
                               (const char *const[]){ "audio_tokenizer_config.json", "chat_template.jinja",
                                                      "chat_template.json", NULL },
                               "preprocessor_config.json" },
    [COMPANIONS_GENERATION] = { (const char *const[]){ "generation_config.json", NULL },
                                (const char *const[]){ NULL }, NULL },
};

bool companions_found(const struct folder *folder, enum companion_set set)
{
    for (const char *const *name = sets[set].essential; *name; name++)
        if (folder_file(folder, *name))
            return true;
    return false;
}

/* Leaves `*added` NULL if the file is there already, or is passed over. */
static bool pass_through(const struct companions *companions, struct node *parent, const char *path,
                         const struct file **added)
{
    struct arena *arena = companions->arena;
    struct error *error = companions->error;
    *added = NULL;
    if (node_find(parent, path_name(path)))
        return true;
    if (!path_is_safe_to_serve(path)) {
        const char *note = arena_format(
            arena, error, "%s is left out: it is a broken link, or a link to an unrelated file.", path);
        return note && vector_push(arena, companions->notes, note, error);
    }
    const struct file *file = *added = file_open_to_serve(companions->files, path, error);
    return file && (!file->size || file_check_downloaded(file, error)) &&
           node_add_source(parent, path_name(path), file, arena, error);
}

static bool add_module(const struct companions *companions, const struct folder *folder, const char *start,
                       unsigned depth)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    const char *name =
        arena_format(&scratch, companions->error, "%.*s.py", (int)strspn(start, TEXT_WORD_CHARACTERS), start);
    const char *path = folder_file(folder, name);
    const struct file *file = NULL;
    if (!name || (path && !pass_through(companions, companions->root, path, &file)))
        return false;
    if (!file || depth == MAX_IMPORT_DEPTH)
        return true;
    const char *code = file_load(file, 0, min_u64(file->size, MAX_CODE_BYTES), &scratch, companions->error);
    static const char *const imports[] = { "from .", "import .", "from . import " };
    for (size_t i = 0; code && i < COUNT_OF(imports); i++)
        for (const char *at = strstr(code, imports[i]); at; at = strstr(at + 1, imports[i]))
            if (!add_module(companions, folder, at + strlen(imports[i]), depth + 1))
                return false;
    return code != NULL;
}

/* A reference is "module.Class", or "repository--module.Class" for code that lives elsewhere. */
static bool add_references(const struct companions *companions, const struct folder *folder,
                           const cJSON *references)
{
    const char *text = cJSON_GetStringValue(references), *separator = text ? strstr(text, "--") : NULL;
    const cJSON *child;
    cJSON_ArrayForEach (child, references)
        if (!add_references(companions, folder, child))
            return false;
    return !text || add_module(companions, folder, separator ? separator + 2 : text, 0);
}

bool companions_add_code(const struct companions *companions, const struct folder *folder,
                         const cJSON *settings)
{
    return add_references(companions, folder, json_get(settings, "auto_map"));
}

static bool add_chat_templates(const struct companions *companions, const struct folder *folder)
{
    static const char name[] = "additional_chat_templates";
    const char *path = folder_subfolder(folder, name);
    if (!path || !path_is_safe_to_serve(path))
        return true;
    const struct folder *templates = folder_open(path, companions->arena, companions->error);
    struct node *node =
        templates ? node_add(companions->root, name, NODE_FOLDER, companions->arena, companions->error)
                  : NULL;
    const struct file *file;
    if (!node)
        return false;
    vector_each (entry, &templates->entries)
        if (!entry->is_folder && text_ends_with(entry->name, ".jinja") &&
            !pass_through(companions, node, entry->path, &file))
            return false;
    return true;
}

bool companions_add(const struct companions *companions, const struct folder *folder, enum companion_set set)
{
    const struct file *file;
    vector_each (entry, &folder->entries)
        if (!entry->is_folder &&
            (text_match_any(entry->name, sets[set].essential) ||
             text_match_any(entry->name, sets[set].others)) &&
            !pass_through(companions, companions->root, entry->path, &file))
            return false;
    struct error ignored; /* it is served as it is, and its loader will say what is wrong with it */
    const char *path = folder_file(folder, sets[set].settings);
    CLEANUP(json_free) cJSON *settings = path ? json_load(companions->files, path, &ignored) : NULL;
    return companions_add_code(companions, folder, settings) &&
           (set != COMPANIONS_TOKENIZER || add_chat_templates(companions, folder));
}
