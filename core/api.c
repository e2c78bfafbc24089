/* The public interface, over a model or a run of them. */
#include "ckptfs.h"

#include "base/text.h"
#include "container/json.h"
#include "export/export.h"
#include "handle.h"
#include "io/path.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct ckptfs_reader {
    const struct node *file;
    struct read_ahead ahead;
};

static const struct node *inner(const struct ckptfs_node *node)
{
    return (const struct node *)node;
}

static const struct ckptfs_node *outer(const struct node *node)
{
    return (const struct ckptfs_node *)node;
}

bool handle_publish(const struct error *error, struct ckptfs_error *published)
{
    static const char *const usual_hints[ERROR_USAGE + 1] = {
        [ERROR_INCOMPLETE] = ("If it is still being saved or copied, try again when that ends. If not, copy "
                              "it again from where it was saved."),
        [ERROR_CORRUPT] = "Copy the checkpoint again from where it was saved, or use another one.",
        [ERROR_UNSUPPORTED] = "ckptfs-formats(7) lists what can be read, and what cannot.",
    };
    const char *hint = *error->hint || !usual_hints[error->kind] ? error->hint : usual_hints[error->kind];
    published->status = error->kind == ERROR_INCOMPLETE ? CKPTFS_INCOMPLETE
                        : error->kind == ERROR_USAGE    ? CKPTFS_USAGE
                                                        : CKPTFS_FAILED;
    snprintf(published->message, sizeof published->message, "%s", error->message);
    snprintf(published->hint, sizeof published->hint, "%s", hint);
    text_make_printable(published->message);
    for (char *line = published->hint, *end; line; line = end ? end + 1 : NULL) {
        if ((end = strchr(line, '\n')))
            *end = '\0';
        text_make_printable(line);
        if (end)
            *end = '\n';
    }
    return false;
}

static void *allocate(size_t size, struct ckptfs_error *error)
{
    void *memory = calloc(1, size);
    if (!memory)
        *error = (struct ckptfs_error){ CKPTFS_FAILED, "out of memory", "" };
    return memory;
}

const char *ckptfs_version(void)
{
    return CKPTFS_VERSION;
}

const char *ckptfs_kernels(void)
{
    return cpu_backend.instruction_set();
}

void ckptfs_make_printable(char *text)
{
    text_make_printable(text);
}

struct ckptfs *ckptfs_open(const char *source, const struct ckptfs_options *options,
                           struct ckptfs_error *error)
{
    struct error failure = { 0 };
    struct ckptfs *checkpoint = allocate(sizeof *checkpoint, error);
    if (!checkpoint)
        return NULL;
    checkpoint->options = *options;
    if (model_open(&checkpoint->model, source, &checkpoint->options, &failure) &&
        (checkpoint->model.root || run_view_open(&checkpoint->run, &checkpoint->model, &failure)))
        return checkpoint;
    handle_publish(&failure, error);
    ckptfs_close(checkpoint);
    return NULL;
}

void ckptfs_close(struct ckptfs *checkpoint)
{
    if (!checkpoint)
        return;
    run_view_close(&checkpoint->run);
    model_close(&checkpoint->model);
    free(checkpoint);
}

char *handle_publish_json(const cJSON *json, struct error *error, struct ckptfs_error *published)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    const char *text = json ? json_print(json, true, &scratch, error) : NULL;
    if (!text) {
        handle_publish(error, published);
        return NULL;
    }
    char *copy = allocate(strlen(text) + 1, published);
    return copy ? memcpy(copy, text, strlen(text) + 1) : NULL;
}

char *ckptfs_describe(const struct ckptfs *checkpoint, bool lists_tensors, struct ckptfs_error *published)
{
    struct error error = { 0 };
    CLEANUP(json_free) cJSON *info = model_describe(&checkpoint->model, lists_tensors, &error);
    return handle_publish_json(info, &error, published);
}

unsigned ckptfs_threads(const struct ckptfs *checkpoint)
{
    return checkpoint->model.engine.threads;
}

bool ckptfs_reads_below(const struct ckptfs *checkpoint, const char *folder)
{
    const struct folder *run = checkpoint->run.run ? checkpoint->model.location.run : NULL;
    for (const struct file *file = checkpoint->model.files.files; file; file = file->next)
        if (path_is_within(file->path, folder))
            return true;
    return run && path_is_within(run->path, folder);
}

const struct ckptfs_node *ckptfs_root(const struct ckptfs *checkpoint)
{
    return outer(checkpoint->model.root);
}

const struct ckptfs_node *ckptfs_enter(struct ckptfs *checkpoint, const struct ckptfs_node *folder,
                                       struct ckptfs_error *error)
{
    struct error failure = { 0 };
    const struct node *entered = run_view_enter(&checkpoint->run, inner(folder), &failure);
    if (!entered)
        handle_publish(&failure, error);
    return outer(entered);
}

const struct ckptfs_node *ckptfs_lookup(const struct ckptfs_node *folder, const char *name)
{
    return outer(node_find(inner(folder), name));
}

const struct ckptfs_node *ckptfs_entry(const struct ckptfs_node *folder, size_t index)
{
    /* A hidden entry is added last, so leaving it out moves no other. */
    const struct node *child =
        index < inner(folder)->children.count ? inner(folder)->children.items[index] : NULL;
    return child && !child->is_hidden ? outer(child) : NULL;
}

const char *ckptfs_name(const struct ckptfs_node *node)
{
    return inner(node)->name;
}

const char *ckptfs_link_target(const struct ckptfs_node *link)
{
    return inner(link)->target;
}

void ckptfs_stat(const struct ckptfs_node *node, struct stat *status)
{
    enum { PREFERRED_READ_BYTES = 1 << 20 };
    const struct node *entry = inner(node);
    const struct model *model = entry->owner;
    const mode_t modes[] = { [NODE_FOLDER] = S_IFDIR | model->readable | model->readable >> 2,
                             [NODE_FILE] = S_IFREG | model->readable,
                             [NODE_LINK] = S_IFLNK | 0777 };
    uint64_t size = entry->target ? strlen(entry->target) : entry->size;
    *status = (struct stat){ .st_ino = entry->number,
                             .st_mode = modes[entry->kind],
                             .st_nlink = 1,
                             .st_uid = geteuid(),
                             .st_gid = getegid(),
                             .st_size = (off_t)size,
                             .st_blksize = PREFERRED_READ_BYTES,
                             .st_blocks = (blkcnt_t)divide_up(size, 512),
                             .st_atim = model->modified,
                             .st_mtim = model->modified,
                             .st_ctim = model->modified };
}

struct ckptfs_reader *ckptfs_reader_open(const struct ckptfs_node *file, struct ckptfs_error *error)
{
    struct ckptfs_reader *reader = allocate(sizeof *reader, error);
    if (reader)
        reader->file = inner(file);
    return reader;
}

void ckptfs_reader_close(struct ckptfs_reader *reader)
{
    free(reader);
}

bool ckptfs_read(struct ckptfs_reader *reader, uint64_t offset, size_t *size, void *out,
                 struct ckptfs_error *error)
{
    struct error failure = { 0 };
    const struct node *file = reader->file;
    const struct model *model = file->owner;
    *size = offset < file->size ? min_u64(*size, file->size - offset) : 0;
    return engine_read(&model->engine, file, offset, *size, out, &reader->ahead, &failure) ||
           handle_publish(&failure, error);
}

bool ckptfs_export(struct ckptfs *checkpoint, const char *folder, struct ckptfs_error *error)
{
    struct error failure = { 0 };
    const struct model *model = &checkpoint->model;
    if (checkpoint->run.run)
        return error_set(&failure, ERROR_USAGE, "a run that is served lazily cannot be exported") ||
               handle_publish(&failure, error);
    /* A lone file's folder is just where the user keeps it. */
    struct export_job job = { &model->engine, model->root,
                              model->location.is_file ? NULL : model->location.trail.items[0]->path,
                              model->readable, &checkpoint->is_interrupted };
    return export_folder(&job, folder, &failure) || handle_publish(&failure, error);
}

void ckptfs_interrupt(struct ckptfs *checkpoint)
{
    checkpoint->is_interrupted = true;
}
