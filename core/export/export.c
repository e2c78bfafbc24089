#include "export/export.h"

#include "export/staging.h"
#include "io/path.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/statvfs.h>
#include <unistd.h>

struct writer {
    const struct export_job *job;
    const char *target;
    struct progress progress;
};

struct output {
    struct writer *writer;
    const char *name;
    int descriptor;
};

static bool write_failed(const struct output *output, struct error *error)
{
    bool is_full = errno == ENOSPC || errno == EDQUOT;
    error_errno(error, "cannot write %s/%s", output->writer->target, output->name);
    return is_full &&
           error_hint(error,
                      "Nothing was left behind. Free some space, or mount the checkpoint, which needs none.");
}

static bool write_chunk(void *context, uint64_t offset, const void *bytes, size_t size, struct error *error)
{
    const struct output *output = context;
    if (*output->writer->job->is_interrupted)
        return error_set(error, ERROR_SYSTEM, "%s: the export was interrupted, and left nothing behind",
                         output->writer->target);
    for (size_t done = 0; done < size;) {
        ssize_t written =
            pwrite(output->descriptor, (const char *)bytes + done, size - done, (off_t)(offset + done));
        if (written < 0 && errno != EINTR)
            return write_failed(output, error);
        done += written > 0 ? (size_t)written : 0;
    }
    /* Starts the disk now, so that the final flush has little left to wait for. */
    sync_file_range(output->descriptor, (off_t)offset, (off_t)size, SYNC_FILE_RANGE_WRITE);
    progress_advance(&output->writer->progress, size);
    return true;
}

static bool write_file(struct writer *writer, int folder, const struct node *file, struct error *error)
{
    CLEANUP(descriptor_close)
    int descriptor =
        openat(folder, file->name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, writer->job->readable | S_IWUSR);
    struct output output = { writer, file->name, descriptor };
    if (descriptor < 0 || ftruncate(descriptor, (off_t)file->size) != 0)
        return write_failed(&output, error);
    return engine_sweep(writer->job->engine, file, write_chunk, &output, error) &&
           (fsync(descriptor) == 0 || write_failed(&output, error));
}

static mode_t folder_mode(mode_t readable)
{
    return readable | readable >> 2 | S_IWUSR;
}

static bool write_folder(struct writer *writer, int folder, const struct node *node, struct error *error)
{
    vector_each (each, &node->children) {
        const struct node *child = *each;
        if (child->kind == NODE_FILE && !write_file(writer, folder, child, error))
            return false;
        if (child->kind != NODE_FOLDER || child->is_hidden)
            continue;
        CLEANUP(descriptor_close)
        int inner = mkdirat(folder, child->name, folder_mode(writer->job->readable)) == 0
                        ? openat(folder, child->name, O_RDONLY | O_DIRECTORY | O_CLOEXEC)
                        : -1;
        if (inner >= 0 && !write_folder(writer, inner, child, error))
            return false;
        if (inner < 0 || fsync(inner) != 0)
            return write_failed(&(struct output){ writer, child->name, -1 }, error);
    }
    return true;
}

static uint64_t total_bytes(const struct node *node)
{
    uint64_t total = node->size;
    vector_each (child, &node->children)
        total += (*child)->is_hidden ? 0 : total_bytes(*child);
    return total;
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

/* The folder stays private while it fills, so the umask must be applied by hand, and only a new file shows
 * it. */
static mode_t apply_umask(const struct staging *staging, mode_t mode)
{
    static const char name[] = ".umask";
    struct stat status = { .st_mode = S_IRWXU };
    if (mkdirat(staging->folder, name, mode) == 0) {
        fstatat(staging->folder, name, &status, 0);
        unlinkat(staging->folder, name, AT_REMOVEDIR);
    }
    return status.st_mode & ~(mode_t)S_IFMT;
}

bool export_folder(const struct export_job *job, const char *target, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    CLEANUP(staging_close) struct staging staging = { .folder = -1 };
    if (!staging_plan(&staging, target, &scratch, error))
        return false;
    if (job->checkpoint && path_is_within(staging.target, job->checkpoint)) {
        error_set(error, ERROR_SYSTEM, "%s: is inside the checkpoint, which ckptfs never changes",
                  staging.target);
        return error_hint(error, "Name a folder outside %s.", job->checkpoint);
    }
    uint64_t bytes = total_bytes(job->root);
    struct writer writer = { job,
                             staging.target,
                             { job->engine->on_progress, job->engine->progress_context, bytes, 0 } };
    return staging_begin(&staging, error) && check_room(&staging, bytes, error) &&
           write_folder(&writer, staging.folder, job->root, error) &&
           staging_commit(&staging, apply_umask(&staging, folder_mode(job->readable)), error);
}
