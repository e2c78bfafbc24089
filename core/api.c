/* The public interface, over a model or a run of them. */
#include "ckptfs.h"

#include "base/text.h"
#include "container/json.h"
#include "engine/cast.h"
#include "handle.h"
#include "io/pace.h"
#include "io/path.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Between two tries of a checkpoint that is still being written. */
static const double least_pause_seconds = 0.1;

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

void *handle_allocate(size_t size, struct ckptfs_error *error)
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
    return cast_best_kernels()->name;
}

void ckptfs_make_printable(char *text)
{
    text_make_printable(text);
}

static bool open_once(struct ckptfs *checkpoint, const char *source, struct error *error)
{
    return model_open(&checkpoint->model, source, &checkpoint->options, error) &&
           (checkpoint->model.root || run_view_open(&checkpoint->run, &checkpoint->model, error));
}

/* The weights may open before their trainer has written the tokenizer or the optimizer beside them. */
static bool is_finished(const struct ckptfs *checkpoint)
{
    if (checkpoint->run.path)
        return checkpoint->run.listing.slots.count > 0;
    const struct location *location = &checkpoint->model.location;
    if (location->is_file || !location->trail.count)
        return true;
    const char *path = location->trail.items[0]->path;
    struct folder_entry entry = { path_name(path), path, true };
    struct run_checkpoint own = { .entry = &entry, .step = NO_STEP };
    if (!text_match(entry.name, "checkpoint-#", NULL))
        return true;
    run_inspect(&own, NO_STEP);
    return own.state != RUN_UNFINISHED;
}

static void pause_after_try(double started_at, double deadline)
{
    double now = pace_now(), next = pace_next(started_at);
    double seconds = fmin(fmax(next - now, least_pause_seconds), fmax(deadline - now, 0));
    nanosleep(&(struct timespec){ (time_t)seconds, (long)(fmod(seconds, 1) * 1e9) }, NULL);
}

struct ckptfs *ckptfs_open(const char *source, const struct ckptfs_options *options,
                           struct ckptfs_error *error)
{
    for (double deadline = pace_now() + options->wait_seconds;;) {
        struct error failure = { 0 };
        struct ckptfs *checkpoint = handle_allocate(sizeof *checkpoint, error);
        if (!checkpoint)
            return NULL;
        checkpoint->options = *options;
        double started_at = pace_now();
        bool is_last_try = started_at >= deadline, is_open = open_once(checkpoint, source, &failure);
        if (is_open && (is_last_try || is_finished(checkpoint)))
            return checkpoint;
        if (is_open || (options->wait_seconds > 0 && checkpoint->model.location.has_found_nothing))
            failure.kind = ERROR_INCOMPLETE;
        ckptfs_close(checkpoint);
        if (is_last_try || failure.kind != ERROR_INCOMPLETE) {
            handle_publish(&failure, error);
            return NULL;
        }
        pause_after_try(started_at, deadline);
    }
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
    char *copy = handle_allocate(strlen(text) + 1, published);
    return copy ? memcpy(copy, text, strlen(text) + 1) : NULL;
}

char *ckptfs_describe(const struct ckptfs *checkpoint, bool lists_tensors, struct ckptfs_error *error)
{
    struct error failure = { 0 };
    CLEANUP(json_free) cJSON *info = model_describe_views(&checkpoint->model, lists_tensors, &failure);
    const struct folder *run = checkpoint->model.location.run;
    if (info && run && checkpoint->options.lists_checkpoints &&
        !run_describe(info, run, &checkpoint->options, &failure))
        json_free(&info);
    return handle_publish_json(info, &failure, error);
}

unsigned ckptfs_threads(const struct ckptfs *checkpoint)
{
    return checkpoint->model.engine.settings.threads;
}

const char *ckptfs_device_name(const struct ckptfs *checkpoint)
{
    return engine_device_name(&checkpoint->model.engine);
}

bool ckptfs_reads_below(const struct ckptfs *checkpoint, const char *folder)
{
    for (const struct file *file = checkpoint->model.files.files; file; file = file->next)
        if (path_is_within(file->path, folder))
            return true;
    return checkpoint->run.path && path_is_within(checkpoint->run.path, folder);
}
