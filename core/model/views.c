#include "model/views.h"

#include "container/json.h"
#include "model/adaptation.h"
#include "model/average.h"
#include "model/resume/resume.h"

#include <string.h>

static const struct view {
    const char *path; /* in .ckptfs/ */
    view_builder *build;
    bool needs_whole_model, needs_state;
} views[] = {
    [CKPTFS_VIEW_MODEL] = { NULL, view_model, true, false },
    [CKPTFS_VIEW_MASTER] = { "master", view_master, true, false },
    [CKPTFS_VIEW_OPTIMIZER] = { "optimizer", view_optimizer, false, true },
    [CKPTFS_VIEW_RESUME_PLAIN] = { "resume/plain", view_resume_plain, true, true },
    [CKPTFS_VIEW_RESUME_FSDP] = { "resume/fsdp", view_resume_fsdp, true, true },
    [CKPTFS_VIEW_RESUME_DEEPSPEED] = { "resume/deepspeed", view_resume_deepspeed, true, true },
    [CKPTFS_VIEW_ADAPTER] = { "adapter", view_adapter, false, false },
};

bool model_needs_state(const struct model *model)
{
    return views[model->options->view].needs_state || !model->options->hides_other_views;
}

static struct precision precision_of(const struct ckptfs_options *options)
{
    static const struct precision precisions[] = {
        [CKPTFS_DTYPE_AUTO] = { PRECISION_WORKING, DTYPE_NONE },
        [CKPTFS_DTYPE_MASTER] = { PRECISION_MASTER, DTYPE_NONE },
        [CKPTFS_DTYPE_FP32] = { PRECISION_FIXED, DTYPE_F32 },
        [CKPTFS_DTYPE_BF16] = { PRECISION_FIXED, DTYPE_BF16 },
        [CKPTFS_DTYPE_FP16] = { PRECISION_FIXED, DTYPE_F16 },
    };
    return precisions[options->dtype];
}

static struct node *new_folder(struct model *model, struct error *error)
{
    struct node *folder = node_add(NULL, "", NODE_FOLDER, &model->arena, error);
    if (folder)
        folder->owner = model;
    return folder;
}

/* Under a mount, finding out later would kill a program that has the file mapped. */
static bool seek_overflow(struct model *model, struct error *error)
{
    vector_each (file, &model->root->children)
        if (!engine_sweep(&model->engine, *file, error))
            return false;
    return true;
}

static bool build_top(struct model *model, struct error *error)
{
    struct view_request request = { .folder = model->root, .precision = precision_of(model->options) };
    if (!views[model->options->view].build(model, &request, error) ||
        (request.may_overflow && model->options->is_served_lazily && !seek_overflow(model, error)))
        return error_prefix(error, "%s", model->location.shards->path);
    model->served = request.shown;
    model->served->notes = model->named->notes;
    return true;
}

/* Gives `folder` its place at `path`, which may have one slash. */
static bool attach(struct node *hidden, const char *path, struct node *folder, struct arena *arena,
                   struct error *error)
{
    const char *slash = strchr(path, '/'),
               *first = slash ? arena_string(arena, path, (size_t)(slash - path), error) : "";
    struct node *parent = !slash ? hidden : first ? node_find(hidden, first) : NULL;
    if (!parent && !(parent = node_add(hidden, first, NODE_FOLDER, arena, error)))
        return false;
    folder->name = slash ? slash + 1 : path;
    return node_adopt(parent, folder, arena, error);
}

static bool add_other_view(struct model *model, const struct view *view, struct node *hidden,
                           struct error *error)
{
    /* Only an adapter follows --dtype here: the others are there for their precision. */
    struct precision precision = view->build == view_adapter
                                     ? precision_of(model->options)
                                     : (struct precision){ PRECISION_MASTER, DTYPE_NONE };
    struct view_request request = { .folder = new_folder(model, error), .precision = precision };
    struct view_status status = { .path = view->path };
    struct error reason = { 0 };
    if (!request.folder)
        return false;
    bool is_built = model->is_whole || !view->needs_whole_model
                        ? view->build(model, &request, &reason)
                        : error_set(&reason, ERROR_UNSUPPORTED, "another view is at the top");
    if (!is_built)
        status.absence = arena_format(&model->arena, error, "%s%s%s", reason.message,
                                      *reason.hint ? ". " : "", reason.hint);
    return (is_built ? attach(hidden, view->path, request.folder, &model->arena, error)
                     : status.absence != NULL) &&
           vector_push(&model->arena, &model->views, status, error);
}

/* Fills a folder of its own first, so that a failure leaves nothing behind. */
static struct node *build_other_views(struct model *model, struct error *error)
{
    struct arena *arena = &model->arena;
    struct node *filled = new_folder(model, error);
    model->views.count = 0;
    for (const struct view *view = views;
         filled && !model->options->hides_other_views && view < views + COUNT_OF(views); view++)
        if (view->path && !add_other_view(model, view, filled, error))
            return NULL;
    CLEANUP(json_free) cJSON *info = filled ? model_describe(model, false, error) : NULL;
    return info && node_add_text(filled, "info.json", json_print(info, true, arena, error), arena, error)
               ? filled
               : NULL;
}

static bool fill_hidden_folder(struct model *model, struct error *error)
{
    struct fault_watch watch;
    fault_watch_start(&watch);
    const struct node *filled = build_other_views(model, error);
    if (!fault_watch_end(&watch, filled != NULL, error) || !filled)
        return false;
    model->hidden->children = filled->children;
    model->hidden->children_by_name = filled->children_by_name;
    return true;
}

bool model_enter(const struct node *folder, struct error *error)
{
    struct model *model = folder->owner;
    if (folder != model->hidden)
        return true;
    pthread_mutex_lock(&model->views_lock);
    bool is_filled = folder->children.count || fill_hidden_folder(model, error);
    pthread_mutex_unlock(&model->views_lock);
    return is_filled;
}

/* A mount describes itself as it starts, and must not wait for the other views to be built. */
cJSON *model_describe_views(const struct model *described, bool lists_tensors, struct error *error)
{
    if (!described->hidden)
        return model_describe(described, lists_tensors, error);
    struct model *model = described->hidden->owner;
    if (!model->options->is_served_lazily && !model_enter(model->hidden, error))
        return NULL;
    pthread_mutex_lock(&model->views_lock);
    cJSON *info = model_describe(model, lists_tensors, error);
    pthread_mutex_unlock(&model->views_lock);
    return info;
}

/* The other views cost several times what the model folder does, so they wait for their first use. Every file
 * that they read is opened now, to be of the same save. */
static bool add_hidden_folder(struct model *model, struct error *error)
{
    if (!(model->hidden = node_add(model->root, ".ckptfs", NODE_FOLDER, &model->arena, error)))
        return false;
    model->hidden->is_hidden = true;
    bool has_more_settings_to_find = model->adapter && model->adapter->names.count > 1;
    return !has_more_settings_to_find || model_enter(model->hidden, error);
}

bool model_build_views(struct model *model, struct error *error)
{
    model->is_whole = views[model->options->view].needs_whole_model;
    if (!(model->root = new_folder(model, error)) || !(model->companions = new_folder(model, error)) ||
        (model->is_whole && !model_complete(model, error)) ||
        (model->options->average && !average_apply(model, error)) ||
        !(model->named = catalog_copy(model->merged ? model->merged : model->trained, error)))
        return false;
    if (model->is_whole && model->options->names == CKPTFS_NAMES_HUB && !model_give_hub_names(model, error))
        return error_prefix(error, "%s", model->location.shards->path);
    if (model_needs_state(model))
        resume_open_sources(model);
    return model_add_companions(model, error) && build_top(model, error) && add_hidden_folder(model, error);
}
