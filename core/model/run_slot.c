#include "model/run_slot.h"

#include "base/text.h"
#include "io/pace.h"
#include "io/path.h"

#include <stdlib.h>
#include <string.h>

/* Copying a checkpoint writes its files in any order, and file times can be coarse. */
enum { MARK_SLACK_SECONDS = 2 };

/* Sources are checked at every open, unless there are thousands on slow storage. */
static const double slow_check_seconds = 0.25;

struct run_node run_node_make(const char *name, enum node_kind kind, const struct run_node *like)
{
    static _Atomic uint64_t nodes_made;
    return (struct run_node){ .node = { .name = name, .number = ++nodes_made, .kind = kind },
                              .view = like->view,
                              .slot = like->slot,
                              .readable = like->readable,
                              .modified = like->modified };
}

struct run_slot *run_slot_new(const struct run_checkpoint *checkpoint, const struct run_node *root,
                              struct error *error)
{
    struct run_slot *slot = malloc(sizeof *slot);
    char *path = slot ? strdup(checkpoint->entry->path) : NULL;
    if (!path) {
        free(slot);
        return error_null_no_memory(error);
    }
    struct run_node like = { .view = root->view,
                             .slot = slot,
                             .readable = root->readable & path_granted(&checkpoint->status, S_IROTH),
                             .modified = checkpoint->status.st_mtim };
    *slot = (struct run_slot){ .folder = run_node_make(path_name(path), NODE_FOLDER, &like),
                               .path = path,
                               .stamp = checkpoint->stamp,
                               .marked_at = checkpoint->marked_at,
                               .lock = PTHREAD_MUTEX_INITIALIZER };
    return slot;
}

static void discard(struct model **model)
{
    if (*model)
        model_close(*model);
    free(*model);
    *model = NULL;
}

void run_slot_free(struct run_slot *slot)
{
    discard(&slot->model);
    arena_destroy(&slot->arena);
    free(slot->path);
    free(slot);
}

static struct model *open_model(const char *path, const struct ckptfs_options *options, struct error *error)
{
    struct model *model = malloc(sizeof *model);
    if (!model)
        return error_null_no_memory(error);
    if (!model_open(model, path, options, error) ||
        (!model->root && !error_set(error, ERROR_UNSUPPORTED, "%s: is itself a run of checkpoints", path)))
        discard(&model);
    return model;
}

bool run_try_opening(const char *path, const struct ckptfs_options *options, int64_t *step,
                     struct error *error)
{
    struct ckptfs_options frugal = *options;
    frugal.tag = frugal.average = NULL;
    frugal.hides_other_views = true;
    frugal.is_served_lazily = false;
    CLEANUP(discard) struct model *model = open_model(path, &frugal, error);
    if (model && step)
        *step = model->trained->step;
    return model != NULL;
}

static bool outline(struct run_node *folder, const struct node *source, const struct run_node *like,
                    struct error *error)
{
    struct arena *arena = &folder->slot->arena;
    vector_each (each, &source->children) {
        const struct node *child = *each;
        struct run_node *copy = arena_new(arena, struct run_node, error);
        const char *name = copy ? arena_string(arena, child->name, strlen(child->name), error) : NULL;
        if (!name)
            return false;
        *copy = run_node_make(name, child->kind, like);
        copy->parent = folder;
        copy->node.size = child->size;
        copy->node.is_hidden = child->is_hidden;
        if (!node_adopt(&folder->node, &copy->node, arena, error) ||
            (!child->is_hidden && !outline(copy, child, like, error)))
            return false;
    }
    return true;
}

/* A run that resumed from further back writes over its later checkpoints, whose old marks stay meanwhile. */
static bool check_not_being_rewritten(const struct run_slot *slot, const struct model *model,
                                      struct error *error)
{
    double finished_at = pace_seconds(slot->marked_at) + MARK_SLACK_SECONDS;
    for (const struct file *file = model->files.files; file && slot->marked_at.tv_sec; file = file->next)
        if (path_is_within(file->path, slot->path) && !text_ends_with(file->path, ".json") &&
            pace_seconds(file->identity.st_mtim) > finished_at &&
            pace_is_recent(file->identity.st_mtim, RUN_SETTLING_SECONDS))
            return error_set(error, ERROR_INCOMPLETE, "%s: is being saved again", slot->path);
    return true;
}

static bool retire(struct run_slot *slot, struct error *error)
{
    slot->is_gone = true;
    return error_set(error, ERROR_INCOMPLETE, "%s: was removed or saved again", slot->path);
}

static bool outline_model(struct run_slot *slot, struct model *model, struct error *error)
{
    struct run_node like = {
        .view = slot->folder.view, .slot = slot, .readable = model->readable, .modified = model->modified
    };
    if (!outline(&slot->folder, model->root, &like, error)) {
        slot->is_gone = true; /* half an outline cannot be built on */
        return false;
    }
    slot->sources_stamp = file_set_stamp(&model->files);
    slot->is_outlined = true;
    return true;
}

/* A failure is not remembered, since the checkpoint may be a copy that is still arriving. */
static bool open_slot(struct run_slot *slot, const struct ckptfs_options *options, struct error *error)
{
    if (!slot->is_outlined && !slot->marked_at.tv_sec)
        slot->digest = folder_digest(slot->path).stamp;
    CLEANUP(discard) struct model *model = open_model(slot->path, options, error);
    if (!model || !check_not_being_rewritten(slot, model, error))
        return false;
    if (slot->is_outlined && file_set_stamp(&model->files) != slot->sources_stamp)
        return retire(slot, error);
    if (!slot->is_outlined && !outline_model(slot, model, error))
        return false;
    slot->model = model;
    model = NULL;
    return true;
}

/* Also catches a folder that was replaced while it was being opened. */
static bool check_sources(struct run_slot *slot, struct error *error)
{
    double start = pace_now();
    if (start < slot->next_check_at)
        return true;
    bool is_current = file_set_is_current(&slot->model->files);
    if (pace_now() - start > slow_check_seconds)
        slot->next_check_at = pace_next(start);
    return is_current || retire(slot, error);
}

bool run_slot_acquire(struct run_slot *slot, const struct ckptfs_options *options, struct error *error)
{
    pthread_mutex_lock(&slot->lock);
    slot->is_opening = !slot->model;
    bool is_open = slot->is_gone
                       ? retire(slot, error)
                       : (slot->model || open_slot(slot, options, error)) && check_sources(slot, error);
    slot->readers += is_open;
    slot->used_at = pace_now();
    slot->is_opening = false;
    pthread_mutex_unlock(&slot->lock);
    return is_open;
}

void run_slot_release(struct run_slot *slot)
{
    slot->used_at = pace_now();
    slot->readers--;
}

bool run_slot_outline_hidden(const struct run_node *hidden, struct error *error)
{
    struct run_slot *slot = hidden->slot;
    if (!model_enter(slot->model->hidden, error))
        return false;
    pthread_mutex_lock(&slot->lock);
    if (!slot->is_hidden_outlined && !slot->is_gone) {
        slot->is_hidden_outlined = outline((struct run_node *)hidden, slot->model->hidden, hidden, error);
        slot->is_gone = !slot->is_hidden_outlined; /* half an outline cannot be built on */
    }
    pthread_mutex_unlock(&slot->lock);
    return slot->is_hidden_outlined || retire(slot, error);
}

const struct node *run_slot_resolve(const struct run_node *node, struct error *error)
{
    if (!node->parent)
        return node->slot->model->root;
    const struct node *folder = run_slot_resolve(node->parent, error);
    if (!folder || !model_enter(folder, error))
        return NULL;
    const struct node *found = node_find(folder, node->node.name);
    if (found && found->size == node->node.size)
        return found;
    retire(node->slot, error);
    return NULL;
}

bool run_slot_close(struct run_slot *slot)
{
    if (pthread_mutex_trylock(&slot->lock) != 0)
        return false;
    bool is_unused = !slot->readers;
    if (is_unused) {
        discard(&slot->model);
        slot->used_at = 0;
        slot->next_check_at = 0;
    }
    pthread_mutex_unlock(&slot->lock);
    return is_unused;
}
