#include "model/run_view.h"

#include "io/path.h"

#include <stdlib.h>
#include <unistd.h>

static bool add_link(struct model *run, const char *name, const char *target, struct error *error)
{
    if (!target || !node_find(run->root, target))
        return true;
    struct node *link = node_add(run->root, name, NODE_LINK, &run->arena, error);
    if (link)
        link->target = target;
    return link != NULL;
}

/* What is not a path, such as a model's name, stays as it is. */
static bool resolve_options(struct ckptfs_options *options, struct arena *arena, struct error *error)
{
    const char **paths[] = { &options->base, &options->config, &options->tokenizer,
                             &options->adapter_config };
    const char *here = path_resolve(".", arena, error);
    const char **also =
        here ? arena_copy(arena, options->also, options->also_count * sizeof *also, error) : NULL;
    for (size_t i = 0; also && i < COUNT_OF(paths) + options->also_count; i++) {
        const char **path = i < COUNT_OF(paths) ? paths[i] : &also[i - COUNT_OF(paths)];
        if (*path && **path != '/' && access(*path, F_OK) == 0 &&
            !(*path = path_join(here, *path, arena, error)))
            return false;
    }
    options->also = also;
    return also != NULL;
}

bool run_view_open(struct run_view *view, struct model *run, struct error *error)
{
    const struct folder *folder = run->location.run;
    struct stat status;
    struct error ignored; /* a run need not have a best checkpoint */
    uint64_t step;
    *view = (struct run_view){ .run = run, .options = *run->options, .lock = PTHREAD_MUTEX_INITIALIZER };
    if (stat(folder->path, &status) != 0)
        return error_errno(error, "%s", folder->path);
    run->modified = status.st_mtim;
    run->readable = path_readable_by(folder->path, &status);
    if (!resolve_options(&view->options, &run->arena, error) ||
        !(run->root = node_add(NULL, "", NODE_FOLDER, &run->arena, error)))
        return false;
    run->root->owner = run;
    vector_each (entry, &folder->entries)
        if (run_checkpoint_step(entry, &step) &&
            !node_add(run->root, entry->name, NODE_FOLDER, &run->arena, error))
            return false;
    return add_link(run, "latest", run_latest(folder, &run->files, &run->arena, &ignored), error) &&
           add_link(run, "best", run_best(folder, &run->files, &run->arena, &ignored), error) &&
           (view->opened = arena_array(&run->arena, run->root->children.count, sizeof *view->opened, error));
}

static void discard(struct model *model)
{
    if (model)
        model_close(model);
    free(model);
}

void run_view_close(struct run_view *view)
{
    for (size_t i = 0; view->opened && i < view->run->root->children.count; i++)
        discard(view->opened[i]);
}

/* A failure is not remembered, since the checkpoint may still have been filling. */
static struct model *open_checkpoint(struct run_view *view, const char *name, struct error *error)
{
    const struct folder_entry *entry = map_get(&view->run->location.run->by_name, name);
    struct model *model = malloc(sizeof *model);
    if (!model)
        return error_null(error, ERROR_SYSTEM, "out of memory");
    if (model_open(model, entry->path, &view->options, error) &&
        (model->root ||
         error_set(error, ERROR_UNSUPPORTED, "%s: is itself a run of checkpoints", entry->path)))
        return model;
    discard(model);
    return NULL;
}

const struct node *run_view_enter(struct run_view *view, const struct node *folder, struct error *error)
{
    for (size_t i = 0; view->run && folder->owner == view->run && i < view->run->root->children.count; i++) {
        if (view->run->root->children.items[i] != folder)
            continue;
        pthread_mutex_lock(&view->lock);
        if (!view->opened[i])
            view->opened[i] = open_checkpoint(view, folder->name, error);
        const struct model *model = view->opened[i];
        pthread_mutex_unlock(&view->lock);
        return model ? model->root : NULL;
    }
    return folder;
}
