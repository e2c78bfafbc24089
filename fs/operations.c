#include "operations.h"

#include "listing.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysmacros.h>

enum { READ_AHEAD_KIB = 4096, MAX_BACKGROUND_REQUESTS = 64 };

/* Only the entries of a run's root ever change, and the kernel must ask for those each time. */
static const double cache_seconds = 86400;

static struct mount *mount_of(fuse_req_t request)
{
    return fuse_req_userdata(request);
}

/* FUSE carries each pointer as a number. */
static void *pointer_from(uint64_t number)
{
    return (void *)(uintptr_t)number; /* NOLINT(performance-no-int-to-ptr) */
}

static const struct ckptfs_node *node_of(fuse_req_t request, fuse_ino_t inode)
{
    return inode == FUSE_ROOT_ID ? ckptfs_root(mount_of(request)->checkpoint) : pointer_from(inode);
}

static void reply_failure(fuse_req_t request, const struct ckptfs_error *error)
{
    const struct server_options *options = mount_of(request)->options;
    options->on_error(options->context, error);
    fuse_reply_err(request, EIO);
}

/* At ESTALE, the kernel looks the path up afresh, and so finds a checkpoint's new save or its absence. */
static void reply_refusal(fuse_req_t request, const struct ckptfs_node *node,
                          const struct ckptfs_error *error)
{
    if (ckptfs_is_gone(node))
        fuse_reply_err(request, ESTALE);
    else
        reply_failure(request, error);
}

/* Replies by itself if it fails. */
static const struct ckptfs_node *enter(fuse_req_t request, fuse_ino_t inode)
{
    struct ckptfs_error error;
    const struct ckptfs_node *folder = node_of(request, inode);
    if (ckptfs_enter(folder, &error))
        return folder;
    reply_refusal(request, folder, &error);
    return NULL;
}

/* The kernel names the calling thread, but a loader's threads share one load. Only a run needs to know. */
static pid_t calling_process(fuse_req_t request)
{
    static const char label[] = "Tgid:";
    pid_t caller = fuse_req_ctx(request)->pid;
    char path[32], line[128];
    snprintf(path, sizeof path, "/proc/%d/status", caller);
    FILE *status = ckptfs_is_run(node_of(request, FUSE_ROOT_ID)) ? fopen(path, "re") : NULL;
    if (!status)
        return caller;
    while (fgets(line, sizeof line, status))
        if (strncmp(line, label, strlen(label)) == 0)
            caller = (pid_t)strtol(line + strlen(label), NULL, 10);
    fclose(status);
    return caller;
}

static double attribute_seconds(const struct stat *status)
{
    return S_ISLNK(status->st_mode) ? 0 : cache_seconds;
}

static void on_init(void *mount, struct fuse_conn_info *connection)
{
    (void)mount;
    connection->max_write = MAX_REQUEST_BYTES; /* libfuse sizes reads by it too */
    connection->max_background = MAX_BACKGROUND_REQUESTS;
    connection->congestion_threshold = MAX_BACKGROUND_REQUESTS;
    /* The first would ask for attributes at every read; the second only slows requests that carry no data. */
    connection->want &= ~(unsigned)(FUSE_CAP_AUTO_INVAL_DATA | FUSE_CAP_SPLICE_READ);
}

static void on_lookup(fuse_req_t request, fuse_ino_t parent, const char *name)
{
    const struct ckptfs_node *folder = enter(request, parent);
    if (!folder)
        return;
    const struct ckptfs_node *node = ckptfs_lookup(folder, name);
    struct fuse_entry_param entry = { .ino = (uintptr_t)node,
                                      .entry_timeout = ckptfs_is_run(folder) ? 0 : cache_seconds };
    if (node)
        ckptfs_stat(node, &entry.attr);
    entry.attr_timeout = attribute_seconds(&entry.attr);
    if (fuse_reply_entry(request, &entry) != 0 && node)
        ckptfs_forget(node, 1);
}

static void on_forget(fuse_req_t request, fuse_ino_t inode, uint64_t lookups)
{
    ckptfs_forget(node_of(request, inode), lookups);
    fuse_reply_none(request);
}

static void on_getattr(fuse_req_t request, fuse_ino_t inode, struct fuse_file_info *file)
{
    struct stat status;
    (void)file;
    ckptfs_stat(node_of(request, inode), &status);
    fuse_reply_attr(request, &status, attribute_seconds(&status));
}

static void on_readlink(fuse_req_t request, fuse_ino_t inode)
{
    char target[NAME_MAX + 1];
    if (ckptfs_read_link(node_of(request, inode), calling_process(request), target, sizeof target))
        fuse_reply_readlink(request, target);
    else
        fuse_reply_err(request, ENOENT);
}

static void on_opendir(fuse_req_t request, fuse_ino_t inode, struct fuse_file_info *file)
{
    struct listing *listing = calloc(1, sizeof *listing);
    (void)inode;
    file->fh = (uintptr_t)listing;
    if (!listing)
        fuse_reply_err(request, ENOMEM);
    else if (fuse_reply_open(request, file) != 0)
        listing_free(listing);
}

static void on_readdir(fuse_req_t request, fuse_ino_t inode, size_t size, off_t offset,
                       struct fuse_file_info *file)
{
    struct listing *listing = pointer_from(file->fh);
    if (!offset || !listing->size) {
        const struct ckptfs_node *folder = enter(request, inode);
        if (!folder)
            return;
        if (!listing_fill(listing, request, folder)) {
            fuse_reply_err(request, ENOMEM);
            return;
        }
    }
    listing_reply(listing, request, (size_t)offset, size);
}

static void on_releasedir(fuse_req_t request, fuse_ino_t inode, struct fuse_file_info *file)
{
    (void)inode;
    listing_free(pointer_from(file->fh));
    fuse_reply_err(request, 0);
}

/* The kernel caps read-ahead at 128 KiB, and resets it when the session starts. Only root may raise it. */
static void raise_read_ahead(dev_t device)
{
    char path[64];
    snprintf(path, sizeof path, "/sys/class/bdi/%u:%u/read_ahead_kb", major(device), minor(device));
    FILE *setting = fopen(path, "we");
    if (setting) {
        fprintf(setting, "%d\n", READ_AHEAD_KIB);
        fclose(setting);
    }
}

static void on_open(fuse_req_t request, fuse_ino_t inode, struct fuse_file_info *file)
{
    struct mount *mount = mount_of(request);
    struct ckptfs_error error;
    const struct ckptfs_node *node = node_of(request, inode);
    if ((file->flags & O_ACCMODE) != O_RDONLY || file->flags & O_TRUNC) { /* root can remount it as rw */
        fuse_reply_err(request, EROFS);
        return;
    }
    struct ckptfs_reader *reader = ckptfs_reader_open_for(node, calling_process(request), &error);
    if (!reader) {
        reply_refusal(request, node, &error);
        return;
    }
    if (!atomic_flag_test_and_set(&mount->has_opened))
        raise_read_ahead(mount->device);
    file->fh = (uintptr_t)reader;
    file->keep_cache = true;
    if (fuse_reply_open(request, file) != 0)
        ckptfs_reader_close(reader);
}

static void on_release(fuse_req_t request, fuse_ino_t inode, struct fuse_file_info *file)
{
    (void)inode;
    ckptfs_reader_close(pointer_from(file->fh));
    fuse_reply_err(request, 0);
}

/* Each thread keeps one, so that it stays in the core's cache. */
static void *reply_buffer(const struct mount *mount)
{
    void *buffer = pthread_getspecific(mount->reply_buffer);
    if (!buffer && (buffer = aligned_alloc(4096, MAX_REQUEST_BYTES)))
        pthread_setspecific(mount->reply_buffer, buffer);
    return buffer;
}

/* A short reply would read as zeros through a mapping, so a read is answered in full or fails. */
static void on_read(fuse_req_t request, fuse_ino_t inode, size_t size, off_t offset,
                    struct fuse_file_info *file)
{
    struct ckptfs_error error;
    void *buffer = size <= MAX_REQUEST_BYTES ? reply_buffer(mount_of(request)) : NULL;
    (void)inode;
    if (!buffer)
        fuse_reply_err(request, ENOMEM);
    else if (ckptfs_read(pointer_from(file->fh), (uint64_t)offset, &size, buffer, &error))
        fuse_reply_buf(request, buffer, size);
    else
        reply_failure(request, &error);
}

const struct fuse_lowlevel_ops mount_operations = {
    .init = on_init,
    .lookup = on_lookup,
    .forget = on_forget,
    .getattr = on_getattr,
    .readlink = on_readlink,
    .opendir = on_opendir,
    .readdir = on_readdir,
    .releasedir = on_releasedir,
    .open = on_open,
    .read = on_read,
    .release = on_release,
};
