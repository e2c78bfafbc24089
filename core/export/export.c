#include "export/export.h"

#include "export/distributed.h"
#include "export/leftovers.h"
#include "export/source_check.h"
#include "io/path.h"

#include <string.h>
#include <sys/statvfs.h>

int export_compare_files(const void *a, const void *b)
{
    return strcmp((*(const struct file *const *)a)->path, (*(const struct file *const *)b)->path);
}

/* Object-store mounts report no blocks at all, which says nothing of their room. */
static bool check_room(const struct staging *staging, uint64_t bytes, struct error *error)
{
    struct statvfs room;
    if (fstatvfs(staging->folder, &room) != 0 || !room.f_blocks ||
        bytes / max_u64(room.f_frsize, 1) <= room.f_bfree)
        return true;
    error_set(error, ERROR_SYSTEM, "%s: needs %" PRIu64 " bytes, but its disk has %" PRIu64 " free",
              staging->target, bytes, (uint64_t)room.f_bavail * room.f_frsize);
    return error_hint(error, "Free some space, or mount the checkpoint, which needs none.");
}

static bool check_outside(const char *target, const text_list *sources, struct error *error)
{
    vector_each (source, sources)
        if (path_is_within(target, *source)) {
            error_set(error, ERROR_SYSTEM, "%s: is inside the checkpoint, which ckptfs never changes",
                      target);
            return error_hint(error, "Name a folder outside %s.", *source);
        }
    return true;
}

static bool export_alone(const struct share *share, struct staging *staging, struct error *error)
{
    const struct export_job *job = share->job;
    CLEANUP(checksums_destroy)
    struct checksums checksums = { .is_interrupted = job->is_interrupted, .lock = PTHREAD_MUTEX_INITIALIZER };
    return staging_check_target(staging, error) && staging_begin(staging, KIND_PARTIAL, error) &&
           leftovers_clear(staging, NULL, &job->sources, error) && check_room(staging, share->bytes, error) &&
           source_check_list(share, &checksums, error) &&
           share_write(share, staging->folder, &checksums, error) &&
           source_check_finish(share, &checksums, error) && !*job->is_interrupted &&
           staging_publish(staging, staging->parent, staging->name, error);
}

static bool export_as(const struct export_job *job, const struct task *task, const char *target,
                      bool *is_complete, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    CLEANUP(staging_close) struct staging staging = STAGING_NONE;
    if (!staging_plan(&staging, target, job->readable, &scratch, error) ||
        !check_outside(staging.target, &job->sources, error))
        return false;
    struct share share = { .job = job, .target = staging.target };
    if (!share_plan(&share, task->rank, task->count, &scratch, error))
        return false;
    if (task->count > 1 ? distributed_export(&share, &staging, task, is_complete, error)
                        : (*is_complete = export_alone(&share, &staging, error)))
        return true;
    return *job->is_interrupted &&
           error_set(error, ERROR_SYSTEM, "%s: the export was interrupted%s", staging.target,
                     task->count > 1 ? "" : ", and left nothing behind");
}

bool export_folder(const struct export_job *job, const char *target, struct error *error)
{
    return export_as(job, &(struct task){ .count = 1 }, target, &(bool){ false }, error);
}

bool export_share(const struct export_job *job, const char *target, bool *is_complete, struct error *error)
{
    struct task task;
    return launcher_find_task(&task, error) && export_as(job, &task, target, is_complete, error);
}
