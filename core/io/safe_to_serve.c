/* A link in a stranger's checkpoint could name any file of ours. So a file that will be shown must be
 *
 *   - in its own folder or below, and not hidden there, as .git/config is; or
 *   - a model's file of the same name elsewhere; or
 *   - what one of those stands for in a store that names files by their hash. */
#include "base/text.h"
#include "io/file.h"
#include "io/path.h"

#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_LINKS = 40, SETTINGS_BYTES = 1 << 20 };

/* Names that nothing but a model, a tokenizer or a trainer gives a file. */
static const char *const telling_names[] = { "tokenizer.json",
                                             "tokenizer_config.json",
                                             "tokenizer.model",
                                             "spiece.model",
                                             "tekken.json",
                                             "merges.txt",
                                             "special_tokens_map.json",
                                             "added_tokens.json",
                                             "chat_template.jinja",
                                             "chat_template.json",
                                             "generation_config.json",
                                             "preprocessor_config.json",
                                             "processor_config.json",
                                             "adapter_config.json",
                                             "lora_train_meta.json",
                                             "trainer_state.json",
                                             "scheduler.pt",
                                             "scaler.pt",
                                             "rng_state.pth",
                                             "latest_universal",
                                             "latest_checkpointed_iteration.txt",
                                             NULL };
static const char *const telling_patterns[] = { "modeling_*.py",
                                                "configuration_*.py",
                                                "tokenization_*.py",
                                                "*processing_*.py",
                                                "*.tiktoken",
                                                "tokenizer.model.v#",
                                                "*processor_config.json",
                                                "*.tensor.swp",
                                                "latest",
                                                "additional_chat_templates",
                                                NULL };

static bool join(char out[PATH_MAX], const char *folder, const char *name)
{
    return snprintf(out, PATH_MAX, "%s/%s", text_equals(folder, "/") ? "" : folder, name) < PATH_MAX;
}

static void copy_folder_part(char out[PATH_MAX], const char *path)
{
    int size = (int)(path_name(path) - path);
    snprintf(out, PATH_MAX, "%.*s", size > 1 ? size - 1 : 1, size ? path : ".");
}

static bool mentions(const char *folder, const char *name, const char *text)
{
    char path[PATH_MAX];
    CLEANUP(descriptor_close) int descriptor = join(path, folder, name) ? open(path, FILE_OPEN_FLAGS) : -1;
    char *bytes = descriptor >= 0 ? malloc(SETTINGS_BYTES) : NULL;
    ssize_t size = bytes ? pread(descriptor, bytes, SETTINGS_BYTES, 0) : -1;
    bool is_found = size > 0 && memmem(bytes, (size_t)size, text, strlen(text));
    free(bytes);
    return is_found;
}

static bool has_remote_code(const char *folder)
{
    static const char *const settings[] = { "config.json", "tokenizer_config.json",
                                            "preprocessor_config.json" };
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        if (mentions(folder, settings[i], "\"auto_map\""))
            return true;
    return false;
}

bool path_is_model_folder(const char *path)
{
    char inside[PATH_MAX];
    for (const char *const *name = telling_names; *name; name++)
        if (join(inside, path, *name) && access(inside, F_OK) == 0)
            return true;
    return mentions(path, "config.json", "\"model_type\"") ||
           mentions(path, "config.json", "\"architectures\"") || has_remote_code(path);
}

/* Any program may have a config.json, a dict.txt or a settings.py. */
static bool is_model_file(const char *folder, const char *name)
{
    char above[PATH_MAX];
    if (text_match_any(name, telling_names) || text_match_any(name, telling_patterns))
        return true;
    if (text_ends_with(name, ".py"))
        return has_remote_code(folder);
    copy_folder_part(above, folder);
    return path_is_model_folder(text_equals(path_name(folder), "additional_chat_templates") ? above : folder);
}

static bool is_openly_within(const char *path, const char *folder)
{
    return path_is_within(path, folder) && !text_equals(folder, "/") && !strstr(path + strlen(folder), "/.");
}

/* To name a file here is to know its hash. */
static bool is_in_hash_store(const char *path)
{
    static const char *const stores[] = {
        "*/@(models|datasets|spaces)--*/blobs/*",
        "*/blobs/[0-9a-f][0-9a-f]/*", /* Hugging Face's */
        "*/annex/objects/*",
        "*/.dvc/cache/*",
        "*/files/md5/[0-9a-f][0-9a-f]/*",
    };
    for (size_t i = 0; i < COUNT_OF(stores); i++)
        if (fnmatch(stores[i], path, FNM_EXTMATCH) == 0)
            return true;
    return false;
}

/* One step on the way to a file: a path in which only the last part may be a link. */
struct step {
    char folder[PATH_MAX], path[PATH_MAX];
};

static bool step_to(struct step *step, const char *path)
{
    char folder[PATH_MAX];
    const char *name = path_name(path);
    copy_folder_part(folder, path);
    return *name && !text_equals(name, ".") && !text_equals(name, "..") && realpath(folder, step->folder) &&
           join(step->path, step->folder, name);
}

static bool step_along_link(struct step *step)
{
    char target[PATH_MAX], joined[PATH_MAX];
    ssize_t size = readlink(step->path, target, sizeof target - 1);
    while (size > 1 && target[size - 1] == '/')
        size--;
    if (size <= 0)
        return false;
    target[size] = '\0';
    return *target == '/' ? step_to(step, target)
                          : join(joined, step->folder, target) && step_to(step, joined);
}

/* Leaves `step` at the file itself. */
static bool follow_safely(const char *path, struct step *step)
{
    char own[PATH_MAX], named_in[PATH_MAX]; /* the last folder in which the file has its name */
    bool keeps_name = true, stays_in_store = true;
    struct stat status;
    if (!step_to(step, path))
        return false;
    for (int links = 0;; links++) {
        keeps_name = keeps_name && text_equals(path_name(step->path), path_name(path));
        if (keeps_name)
            memcpy(named_in, step->folder, sizeof named_in);
        else
            stays_in_store = stays_in_store && is_in_hash_store(step->path);
        if (links == MOST_LINKS || lstat(step->path, &status) != 0)
            return false;
        if (!S_ISLNK(status.st_mode))
            break;
        if (!step_along_link(step))
            return false;
    }
    copy_folder_part(own, path);
    return (text_equals(named_in, own) || is_openly_within(named_in, own) ||
            is_model_file(named_in, path_name(path))) &&
           (stays_in_store || is_openly_within(step->path, named_in));
}

bool path_is_safe_to_serve(const char *path)
{
    struct step end;
    return follow_safely(path, &end);
}

/* Fails if any part of the absolute `path` has become a link. Cuts it up. */
static bool stat_without_links(char *path, struct stat *status)
{
    CLEANUP(descriptor_close) int descriptor = open("/", O_PATH | O_CLOEXEC);
    char *rest;
    for (const char *name = strtok_r(path, "/", &rest); name; name = strtok_r(NULL, "/", &rest)) {
        CLEANUP(descriptor_close) int folder = descriptor_take(&descriptor);
        descriptor = openat(folder, name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    }
    return fstat(descriptor, status) == 0;
}

struct file *file_open_to_serve(struct file_set *set, const char *path, struct error *error)
{
    struct file *file = file_open(set, path, error);
    struct step end;
    struct stat status;
    if (!file)
        return NULL;
    if (!follow_safely(path, &end))
        return error_null(error, ERROR_CORRUPT, "%s: is a link to an unrelated file", path);
    if (!stat_without_links(end.path, &status) || status.st_dev != file->identity.st_dev ||
        status.st_ino != file->identity.st_ino)
        return error_null(error, ERROR_INCOMPLETE, "%s: was replaced while it was being opened", path);
    return file;
}
