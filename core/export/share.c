#include "export/share.h"

#include "export/staging.h"
#include "io/folder.h"
#include "io/path.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Shares are whole chunks, so no two machines cache one page of a file. */
enum { CHUNK_BYTES = SWEEP_BUFFER_BYTES };

static bool list_entries(struct share *share, const struct node *folder, const char *path,
                         struct arena *arena, struct error *error)
{
    vector_each (child, &folder->children) {
        if ((*child)->is_hidden || (*child)->kind == NODE_LINK)
            continue;
        struct share_entry entry = { .node = *child,
                                     .path = path ? path_join(path, (*child)->name, arena, error)
                                                  : (*child)->name };
        if (!entry.path || !vector_push(arena, &share->entries, entry, error) ||
            !list_entries(share, *child, entry.path, arena, error))
            return false;
    }
    return true;
}

static uint64_t count_chunks(const struct node *node)
{
    return node->kind == NODE_FILE ? max_u64(divide_up(node->size, CHUNK_BYTES), 1) : 0;
}

static uint64_t first_chunk_of(uint64_t rank, uint64_t tasks, uint64_t total)
{
    return total / tasks * rank + min_u64(rank, total % tasks);
}

bool share_plan(struct share *share, unsigned rank, unsigned tasks, struct arena *arena, struct error *error)
{
    uint64_t total = 0, passed = 0;
    if (!list_entries(share, share->job->root, NULL, arena, error))
        return false;
    vector_each (entry, &share->entries)
        total += count_chunks(entry->node);
    uint64_t own_first = first_chunk_of(rank, tasks, total), own_end = first_chunk_of(rank + 1, tasks, total);
    vector_each (entry, &share->entries) {
        uint64_t first = max_u64(own_first, passed),
                 end = min_u64(own_end, passed + count_chunks(entry->node));
        if ((entry->is_touched = first < end)) {
            entry->start = (first - passed) * CHUNK_BYTES;
            entry->end = min_u64((end - passed) * CHUNK_BYTES, entry->node->size);
            share->bytes += entry->end - entry->start;
        }
        passed += count_chunks(entry->node);
    }
    return true;
}

struct pass;
typedef bool chunk_sink(struct pass *pass, uint64_t offset, const void *bytes, size_t size,
                        struct error *error);

/* A pass over the share's bytes, one file at a time. */
struct pass {
    const struct share *share;
    chunk_sink *sink;
    const struct blob_watcher *watcher;
    struct progress progress;
    const struct share_entry *entry;
    int descriptor;
    _Atomic bool differs;
};

static struct pass pass_start(const struct share *share, chunk_sink *sink, const struct blob_watcher *watcher)
{
    const struct engine *engine = share->job->engine;
    return (struct pass){ .share = share,
                          .sink = sink,
                          .watcher = watcher,
                          .progress = { engine->on_progress, engine->progress_context, share->bytes, 0 } };
}

static bool pass_chunk(void *context, uint64_t index, struct sweep_worker *worker, struct error *error)
{
    struct pass *pass = context;
    const struct export_job *job = pass->share->job;
    uint64_t offset = pass->entry->start + index * CHUNK_BYTES;
    size_t size = min_u64(CHUNK_BYTES, pass->entry->end - offset);
    if (*job->is_interrupted)
        return error_set(error, ERROR_SYSTEM, "was interrupted");
    blob_watch(pass->watcher);
    bool is_read =
        engine_read(job->engine, pass->entry->node, offset, size, worker->buffer, &worker->ahead, error);
    blob_watch(NULL);
    if (!is_read || !pass->sink(pass, offset, worker->buffer, size, error))
        return false;
    progress_advance(&pass->progress, size);
    return true;
}

static bool pass_file(struct pass *pass, struct error *error)
{
    return engine_share(pass->share->job->engine,
                        divide_up(pass->entry->end - pass->entry->start, CHUNK_BYTES), pass_chunk, pass,
                        error);
}

static bool write_failed(const struct pass *pass, struct error *error)
{
    return staging_failed(pass->share->target, pass->entry->path, error);
}

static bool write_chunk(struct pass *pass, uint64_t offset, const void *bytes, size_t size,
                        struct error *error)
{
    for (size_t done = 0; done < size;) {
        ssize_t written =
            pwrite(pass->descriptor, (const char *)bytes + done, size - done, (off_t)(offset + done));
        if (written < 0 && errno != EINTR)
            return write_failed(pass, error);
        done += written > 0 ? (size_t)written : 0;
    }
    /* Starts the disk now, so that the final flush has little left to wait for. */
    sync_file_range(pass->descriptor, (off_t)offset, (off_t)size, SYNC_FILE_RANGE_WRITE);
    return true;
}

static bool write_file(struct pass *pass, int folder, struct error *error)
{
    CLEANUP(descriptor_close)
    int descriptor = pass->descriptor =
        openat(folder, pass->entry->path, O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC,
               pass->share->job->readable | S_IWUSR);
    if (descriptor < 0 || ftruncate(descriptor, (off_t)pass->entry->node->size) != 0)
        return write_failed(pass, error);
    /* An object store's mount reports a failed upload only on closing. */
    return pass_file(pass, error) && ((fsync(descriptor) == 0 && close(descriptor_take(&descriptor)) == 0) ||
                                      write_failed(pass, error));
}

bool share_write(const struct share *share, int folder, struct checksums *checksums, struct error *error)
{
    struct blob_watcher watcher = { checksums_see, checksums };
    struct pass pass = pass_start(share, write_chunk, &watcher);
    vector_each (entry, &share->entries) {
        pass.entry = entry;
        if (entry->node->kind == NODE_FOLDER &&
            mkdirat(folder, entry->path, staging_folder_mode(share->job->readable)) != 0 && errno != EEXIST)
            return write_failed(&pass, error);
        if (entry->is_touched && !write_file(&pass, folder, error))
            return false;
    }
    vector_each (entry, &share->entries)
        if (entry->node->kind == NODE_FOLDER && !staging_flush(folder, entry->path))
            return staging_failed(share->target, entry->path, error);
    return (staging_flush(folder, ".") || staging_failed(share->target, NULL, error)) &&
           files_confirm_unchanged(share->job->files.items, share->job->files.count, error);
}

static bool compare_chunk(struct pass *pass, uint64_t offset, const void *bytes, size_t size,
                          struct error *error)
{
    char found[64 << 10];
    for (size_t done = 0, step; done < size && !pass->differs; done += step) {
        step = min_u64(sizeof found, size - done);
        ssize_t got = pread(pass->descriptor, found, step, (off_t)(offset + done));
        if (got < 0)
            return error_errno(error, "%s/%s", pass->share->target, pass->entry->path);
        if ((size_t)got != step || memcmp(found, (const char *)bytes + done, step) != 0)
            pass->differs = true;
    }
    return !pass->differs;
}

static bool has_only_exported(const struct node *node, const char *path, struct arena *scratch)
{
    struct error ignored;
    const struct folder *folder = path ? folder_open(path, scratch, &ignored) : NULL;
    if (!folder)
        return false;
    vector_each (entry, &folder->entries) {
        const struct node *child = node_find(node, entry->name);
        if (!child || child->is_hidden ||
            (entry->is_folder && !has_only_exported(child, entry->path, scratch)))
            return false;
    }
    return true;
}

bool share_compare(const struct share *share, int folder, bool *is_same, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct pass pass = pass_start(share, compare_chunk, NULL);
    *is_same = false;
    vector_each (entry, &share->entries) {
        struct stat status;
        if (fstatat(folder, entry->path, &status, AT_SYMLINK_NOFOLLOW) != 0 ||
            (entry->node->kind == NODE_FOLDER
                 ? !S_ISDIR(status.st_mode)
                 : !S_ISREG(status.st_mode) || (uint64_t)status.st_size != entry->node->size))
            return true;
    }
    if (!has_only_exported(share->job->root, share->target, &scratch))
        return true;
    vector_each (entry, &share->entries) {
        if (!entry->is_touched)
            continue;
        pass.entry = entry;
        CLEANUP(descriptor_close)
        int descriptor = pass.descriptor = openat(folder, entry->path, FILE_OPEN_FLAGS);
        if (descriptor < 0)
            return error_errno(error, "%s/%s", share->target, entry->path);
        if (!pass_file(&pass, error))
            return pass.differs;
    }
    return *is_same = true;
}
