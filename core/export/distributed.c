/* An attempt is a folder that is named for the job and for the fingerprint of what it exports. It holds the
 * output, and for each task a mark that it has started and a receipt. Shares therefore meet only if they are
 * bytes of the same export, and a task that finds its own receipt has nothing to write. */
#include "export/distributed.h"

#include "base/text.h"
#include "export/fingerprint.h"
#include "export/leftovers.h"
#include "export/receipt.h"
#include "export/source_check.h"
#include "io/listing.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

struct attempt {
    const struct share *share;
    struct staging *staging;
    const struct task *task;
    char kind[32]; /* with the job's number */
    char start_mark[32];
    const char *name;
    int folder, output;
    struct error *error;
};

static void attempt_close(const struct attempt *attempt)
{
    descriptor_close(&attempt->folder);
    descriptor_close(&attempt->output);
}

static bool write_failed(const struct attempt *attempt)
{
    return staging_failed(attempt->staging->target, NULL, attempt->error);
}

/* The other attempts that bear this job's number. */
static bool list_rivals(const struct attempt *attempt, text_list *rivals)
{
    const struct staging *staging = attempt->staging;
    text_list names = { 0 };
    if (!leftovers_list(staging, &names, attempt->error))
        return false;
    vector_each (name, &names)
        if (text_after(text_after(*name, staging->prefix), attempt->kind) &&
            !text_equals(*name, attempt->name) && !vector_push(staging->arena, rivals, *name, attempt->error))
            return false;
    return true;
}

/* A job has each rank once, so an attempt in which ours has started is from an earlier launch. */
static bool clear_earlier(const struct attempt *attempt)
{
    const struct staging *staging = attempt->staging;
    text_list rivals = { 0 };
    if (!leftovers_clear(staging, attempt->kind, &attempt->share->job->sources, attempt->error) ||
        !list_rivals(attempt, &rivals))
        return false;
    vector_each (name, &rivals) {
        CLEANUP(descriptor_close) int folder = openat(staging->parent, *name, FOLDER_OPEN_FLAGS);
        if (folder >= 0 && faccessat(folder, attempt->start_mark, F_OK, 0) == 0)
            leftovers_discard(staging, *name);
    }
    return true;
}

/* An attempt comes into being with its output folder, which is never made again once it has been renamed. So
 * receipts cannot come to stand for another folder than the one that was written. */
static bool join(struct attempt *attempt)
{
    struct staging *staging = attempt->staging;
    struct stat status;
    if (mkdirat(staging->folder, SHARED_OUTPUT, staging->mode) != 0)
        return write_failed(attempt);
    if (renameat(staging->parent, staging->name, staging->parent, attempt->name) == 0)
        staging->name = NULL;
    else if (errno != ENOTEMPTY && errno != EEXIST)
        return write_failed(attempt);
    attempt->folder = openat(staging->parent, attempt->name, FOLDER_OPEN_FLAGS);
    if (attempt->folder < 0 || fstat(attempt->folder, &status) != 0)
        return write_failed(attempt);
    if (status.st_uid != staging->owner) {
        error_set(attempt->error, ERROR_SYSTEM, "%s/%s: belongs to another user", staging->above,
                  attempt->name);
        return error_hint(attempt->error, "Export to a folder of your own.");
    }
    attempt->output = openat(attempt->folder, SHARED_OUTPUT, FOLDER_OPEN_FLAGS);
    CLEANUP(descriptor_close)
    int mark = attempt->output < 0 ? -1
                                   : openat(attempt->folder, attempt->start_mark,
                                            O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, S_IRUSR | S_IWUSR);
    return mark >= 0 || write_failed(attempt);
}

static bool write_share(const struct attempt *attempt)
{
    const struct share *share = attempt->share;
    struct error *error = attempt->error;
    CLEANUP(checksums_destroy) struct checksums checksums = { .lock = PTHREAD_MUTEX_INITIALIZER };
    return receipt_exists(attempt->folder, attempt->task->rank) ||
           (source_check_list(share, &checksums, error) &&
            share_write(share, attempt->output, &checksums, error) &&
            source_check_seen(share, &checksums, error) &&
            receipt_write(share, attempt->folder, attempt->task->rank, &checksums.members, error));
}

static bool publish(const struct attempt *attempt)
{
    const struct share *share = attempt->share;
    CLEANUP(checksums_destroy)
    struct checksums checksums = { .is_interrupted = share->job->is_interrupted,
                                   .lock = PTHREAD_MUTEX_INITIALIZER };
    if (receipts_join(share, attempt->folder, attempt->task->count, &checksums, attempt->error) &&
        source_check_finish(share, &checksums, attempt->error))
        return staging_publish(attempt->staging, attempt->folder, SHARED_OUTPUT, attempt->error);
    if (!*share->job->is_interrupted) /* any of its shares may be the wrong one */
        leftovers_discard(attempt->staging, attempt->name);
    return false;
}

/* Otherwise every task would succeed, and no folder appear. */
static bool refuse_if_split(const struct attempt *attempt, bool *has_finished)
{
    unsigned tasks = attempt->task->count;
    const bool *absent = memchr(has_finished, false, tasks);
    text_list rivals = { 0 };
    if (!list_rivals(attempt, &rivals))
        return false;
    vector_each (name, &rivals)
        if (!receipts_list(attempt->share, attempt->staging->parent, *name, has_finished, tasks,
                           attempt->error))
            return false;
    if (memchr(has_finished, false, tasks))
        return true;
    vector_each (name, &rivals)
        leftovers_discard(attempt->staging, *name);
    error_set(attempt->error, ERROR_SYSTEM, "%s: tasks %u and %td saw different source files or options",
              attempt->staging->target, attempt->task->rank, absent - has_finished);
    return error_hint(attempt->error,
                      "Give every task the same options, and the same files at the same paths on a "
                      "shared filesystem.\nName a run's checkpoint with --tag if it is still training.");
}

static bool take_part(struct attempt *attempt, bool *is_complete)
{
    unsigned tasks = attempt->task->count;
    bool *has_finished = arena_array(attempt->staging->arena, tasks, sizeof *has_finished, attempt->error);
    if (!has_finished || !staging_check_target(attempt->staging, attempt->error) || !clear_earlier(attempt) ||
        !join(attempt) || !write_share(attempt) ||
        !receipts_list(attempt->share, attempt->folder, ".", has_finished, tasks, attempt->error))
        return false;
    if (memchr(has_finished, false, tasks))
        return refuse_if_split(attempt, has_finished);
    return *is_complete = publish(attempt);
}

/* Another task may publish at any moment, even before this one starts if an earlier launch wrote its share.
 */
static bool accept_published(const struct attempt *attempt)
{
    const struct staging *staging = attempt->staging;
    CLEANUP(descriptor_close) int target = open(staging->target, FOLDER_OPEN_FLAGS);
    struct stat published, written;
    if (target < 0 || fstat(target, &published) != 0)
        return error_errno(attempt->error, "%s", staging->target);
    bool is_same =
        attempt->output >= 0 && fstat(attempt->output, &written) == 0 && written.st_ino == published.st_ino;
    if (!is_same && !share_compare(attempt->share, target, &is_same, attempt->error))
        return false;
    return is_same || (staging_check_target(staging, attempt->error) && write_failed(attempt));
}

bool distributed_export(const struct share *share, struct staging *staging, const struct task *task,
                        bool *is_complete, struct error *error)
{
    CLEANUP(attempt_close)
    struct attempt attempt = {
        .share = share, .staging = staging, .task = task, .folder = -1, .output = -1, .error = error
    };
    snprintf(attempt.kind, sizeof attempt.kind, KIND_SHARES "%016" PRIx64 "-", task->job);
    snprintf(attempt.start_mark, sizeof attempt.start_mark, "started-%u", task->rank);
    attempt.name = arena_format(staging->arena, error, "%s%s%016" PRIx64, staging->prefix, attempt.kind,
                                fingerprint_of(share));
    if (!attempt.name)
        return false;
    bool is_done = staging_begin(staging, attempt.kind, error) && take_part(&attempt, is_complete);
    if (!*is_complete && !staging_is_taken(staging))
        return is_done;
    struct error ignored;
    if (staging->folder >= 0)
        leftovers_clear(staging, NULL, &share->job->sources, &ignored);
    return *is_complete || accept_published(&attempt);
}
