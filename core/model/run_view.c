#include "model/run_view.h"

#include "base/text.h"
#include "container/json.h"
#include "io/path.h"

#include <stdio.h>
#include <unistd.h>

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
    const char *path = run->location.run->path;
    struct stat status;
    if (stat(path, &status) != 0)
        return error_errno(error, "%s", path);
    struct run_node like = { .view = view,
                             .readable = path_readable_by(path, &status),
                             .modified = status.st_mtim };
    *view = (struct run_view){ .path = path,
                               .options = *run->options,
                               .root = run_node_make("", NODE_FOLDER, &like),
                               .links = { [RUN_LATEST] = run_node_make("latest", NODE_LINK, &like),
                                          [RUN_BEST] = run_node_make("best", NODE_LINK, &like) },
                               .polling = PTHREAD_MUTEX_INITIALIZER,
                               .lock = PTHREAD_MUTEX_INITIALIZER,
                               .wakes_janitor = PTHREAD_COND_INITIALIZER };
    view->options.tag = NULL;
    return resolve_options(&view->options, &run->arena, error) && run_poll(view, true, error);
}

void run_view_close(struct run_view *view)
{
    if (!view->path)
        return;
    run_janitor_stop(view);
    run_holds_destroy(&view->holds);
    for (struct run_slot *slot; (slot = view->slots); run_slot_free(slot))
        view->slots = slot->next;
    arena_destroy(&view->listing.arena);
    json_free(&view->state);
    view->path = NULL;
}

static bool acquire(struct run_slot *slot, struct error *error)
{
    struct run_view *view = slot->folder.view;
    struct error ignored;
    bool is_acquired = run_slot_acquire(slot, &view->options, error);
    if (!is_acquired)
        run_poll(view, true, &ignored); /* so that a second try finds what took its place */
    run_janitor_wake(view);
    return is_acquired;
}

bool run_view_enter(const struct run_node *folder, struct error *error)
{
    struct run_slot *slot = folder->slot;
    if (!slot)
        return run_poll(folder->view, false, error);
    if (folder->node.is_hidden ? slot->is_hidden_outlined : slot->is_outlined)
        return true;
    if (!acquire(slot, error))
        return false;
    bool is_entered = !folder->node.is_hidden || run_slot_outline_hidden(folder, error);
    run_slot_release(slot);
    return is_entered;
}

/* A checkpoint keeps its name if a link would have the same, as a DeepSpeed tag may. */
static bool has_link(const struct run_view *view, enum run_link link)
{
    return view->listing.targets[link] && !map_get(&view->listing.by_name, view->links[link].node.name);
}

static const struct run_node *find_in_root(const struct run_view *view, const char *name)
{
    for (enum run_link link = 0; link < RUN_LINK_COUNT; link++)
        if (text_equals(name, view->links[link].node.name) && has_link(view, link))
            return &view->links[link];
    const struct run_slot *slot = map_get(&view->listing.by_name, name);
    return slot ? &slot->folder : NULL;
}

const struct run_node *run_view_lookup(const struct run_node *folder, const char *name)
{
    struct run_view *view = folder->view;
    pthread_mutex_lock(&view->lock);
    const struct run_node *found =
        folder->slot ? (const struct run_node *)node_find(&folder->node, name) : find_in_root(view, name);
    if (found && found->slot)
        found->slot->references++;
    pthread_mutex_unlock(&view->lock);
    return found;
}

void run_view_forget(const struct run_node *node, uint64_t lookups)
{
    struct run_view *view = node->view;
    struct run_slot *slot = node->slot;
    if (!slot)
        return;
    pthread_mutex_lock(&view->lock);
    bool is_unused = !(slot->references -= lookups);
    pthread_mutex_unlock(&view->lock);
    if (is_unused)
        run_janitor_wake(view);
}

void run_view_list(struct run_view *view, void (*visit)(void *context, const struct node *entry),
                   void *context)
{
    pthread_mutex_lock(&view->polling);
    vector_each (slot, &view->listing.slots)
        visit(context, &(*slot)->folder.node);
    for (enum run_link link = 0; link < RUN_LINK_COUNT; link++)
        if (has_link(view, link))
            visit(context, &view->links[link].node);
    pthread_mutex_unlock(&view->polling);
}

bool run_view_read_link(const struct run_node *link, const pid_t *process, char *target, size_t size)
{
    struct run_view *view = link->view;
    enum run_link which = (enum run_link)(link - view->links);
    pthread_mutex_lock(&view->lock);
    struct run_slot *slot = view->listing.targets[which];
    if (slot && process) {
        run_holds_expire(&view->holds);
        slot = run_holds_follow(&view->holds, *process, which, slot);
    }
    snprintf(target, size, "%s", slot ? slot->folder.node.name : "");
    pthread_mutex_unlock(&view->lock);
    return slot != NULL;
}

const struct node *run_reader_open(struct run_reader *reader, const struct run_node *file, pid_t process,
                                   struct error *error)
{
    struct run_view *view = file->view;
    if (!acquire(file->slot, error))
        return NULL;
    const struct node *source = run_slot_resolve(file, error);
    *reader = (struct run_reader){ .file = file };
    pthread_mutex_lock(&view->lock);
    if (source)
        reader->hold = run_holds_open(&view->holds, process, file, error);
    pthread_mutex_unlock(&view->lock);
    if (reader->hold)
        return source;
    run_slot_release(file->slot);
    return NULL;
}

void run_reader_close(struct run_reader *reader)
{
    struct run_view *view = reader->file->view;
    run_slot_release(reader->file->slot);
    pthread_mutex_lock(&view->lock);
    run_hold_close(reader->hold, reader->file);
    pthread_mutex_unlock(&view->lock);
}
