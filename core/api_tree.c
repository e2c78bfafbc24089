/* The public interface to folders and files. A node is a model's, or else a run's. */
#include "handle.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct ckptfs_reader {
    const struct node *file; /* a model's */
    struct read_ahead ahead;
    struct run_reader in_run; /* zero unless the model is one of a run's */
};

static const struct node *inner(const struct ckptfs_node *node)
{
    return (const struct node *)node;
}

static const struct ckptfs_node *outer(const void *node)
{
    return node;
}

/* NULL for a model's node. */
static const struct run_node *of_run(const struct ckptfs_node *node)
{
    return inner(node)->owner ? NULL : (const struct run_node *)node;
}

const struct ckptfs_node *ckptfs_root(const struct ckptfs *checkpoint)
{
    return checkpoint->run.path ? outer(&checkpoint->run.root) : outer(checkpoint->model.root);
}

bool ckptfs_is_run(const struct ckptfs_node *folder)
{
    const struct run_node *node = of_run(folder);
    return node && node == &node->view->root;
}

bool ckptfs_enter(const struct ckptfs_node *folder, struct ckptfs_error *error)
{
    struct error failure = { 0 };
    return (of_run(folder) ? run_view_enter(of_run(folder), &failure)
                           : model_enter(inner(folder), &failure)) ||
           handle_publish(&failure, error);
}

const struct ckptfs_node *ckptfs_lookup(const struct ckptfs_node *folder, const char *name)
{
    return of_run(folder) ? outer(run_view_lookup(of_run(folder), name))
                          : outer(node_find(inner(folder), name));
}

void ckptfs_forget(const struct ckptfs_node *node, uint64_t lookups)
{
    if (of_run(node))
        run_view_forget(of_run(node), lookups);
}

bool ckptfs_is_gone(const struct ckptfs_node *node)
{
    const struct run_slot *slot = of_run(node) ? of_run(node)->slot : NULL;
    return slot && slot->is_gone;
}

struct visit {
    ckptfs_visitor *visitor;
    void *context;
};

static void visit_entry(void *context, const struct node *entry)
{
    const struct visit *visit = context;
    struct stat status;
    if (entry->is_hidden)
        return;
    ckptfs_stat(outer(entry), &status);
    visit->visitor(visit->context, entry->name, &status);
}

void ckptfs_list(const struct ckptfs_node *folder, ckptfs_visitor *visit, void *context)
{
    struct visit each = { visit, context };
    if (ckptfs_is_run(folder))
        run_view_list(of_run(folder)->view, visit_entry, &each);
    vector_each (child, &inner(folder)->children)
        visit_entry(&each, *child);
}

bool ckptfs_read_link(const struct ckptfs_node *link, pid_t process, char *target, size_t size)
{
    return inner(link)->kind == NODE_LINK && run_view_read_link(of_run(link), &process, target, size);
}

static uint64_t size_of(const struct ckptfs_node *node)
{
    char target[NAME_MAX + 1];
    if (inner(node)->kind != NODE_LINK)
        return inner(node)->size;
    run_view_read_link(of_run(node), NULL, target, sizeof target);
    return strlen(target);
}

void ckptfs_stat(const struct ckptfs_node *node, struct stat *status)
{
    enum { PREFERRED_READ_BYTES = 1 << 20 };
    const struct model *model = inner(node)->owner;
    mode_t readable = model ? model->readable : of_run(node)->readable;
    struct timespec modified = model ? model->modified : of_run(node)->modified;
    const mode_t modes[] = { [NODE_FOLDER] = S_IFDIR | readable | readable >> 2,
                             [NODE_FILE] = S_IFREG | readable,
                             [NODE_LINK] = S_IFLNK | 0777 };
    uint64_t size = size_of(node);
    *status = (struct stat){ .st_ino = inner(node)->number,
                             .st_mode = modes[inner(node)->kind],
                             .st_nlink = 1,
                             .st_uid = geteuid(),
                             .st_gid = getegid(),
                             .st_size = (off_t)size,
                             .st_blksize = PREFERRED_READ_BYTES,
                             .st_blocks = (blkcnt_t)divide_up(size, 512),
                             .st_atim = modified,
                             .st_mtim = modified,
                             .st_ctim = modified };
}

struct ckptfs_reader *ckptfs_reader_open_for(const struct ckptfs_node *file, pid_t process,
                                             struct ckptfs_error *error)
{
    struct error failure = { 0 };
    struct ckptfs_reader *reader = handle_allocate(sizeof *reader, error);
    if (!reader)
        return NULL;
    reader->file =
        of_run(file) ? run_reader_open(&reader->in_run, of_run(file), process, &failure) : inner(file);
    if (reader->file)
        return reader;
    free(reader);
    handle_publish(&failure, error);
    return NULL;
}

struct ckptfs_reader *ckptfs_reader_open(const struct ckptfs_node *file, struct ckptfs_error *error)
{
    return ckptfs_reader_open_for(file, getpid(), error);
}

void ckptfs_reader_close(struct ckptfs_reader *reader)
{
    if (reader && reader->in_run.file)
        run_reader_close(&reader->in_run);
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
