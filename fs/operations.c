#include "operations.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/sysmacros.h>

enum { READ_AHEAD_KIB = 4096, MAX_BACKGROUND_REQUESTS = 64 };

/* Nothing in the tree ever changes. */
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

/* Replies by itself if it fails. */
static const struct ckptfs_node *enter(fuse_req_t request, fuse_ino_t inode)
{
    struct ckptfs_error error;
    const struct ckptfs_node *folder =
        ckptfs_enter(mount_of(request)->checkpoint, node_of(request, inode), &error);
    if (!folder)
        reply_failure(request, &error);
    return folder;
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
    const struct ckptfs_node *folder = enter(request, parent),
                             *node = folder ? ckptfs_lookup(folder, name) : NULL;
    struct fuse_entry_param entry = { .ino = (uintptr_t)node,
                                      .attr_timeout = cache_seconds,
                                      .entry_timeout = cache_seconds };
    if (node)
        ckptfs_stat(node, &entry.attr);
    if (folder)
        fuse_reply_entry(request, &entry);
}

static void on_getattr(fuse_req_t request, fuse_ino_t inode, struct fuse_file_info *file)
{
    struct stat status;
    (void)file;
    ckptfs_stat(node_of(request, inode), &status);
    fuse_reply_attr(request, &status, cache_seconds);
}

static void on_readlink(fuse_req_t request, fuse_ino_t inode)
{
    fuse_reply_readlink(request, ckptfs_link_target(node_of(request, inode)));
}

static void on_readdir(fuse_req_t request, fuse_ino_t inode, size_t size, off_t offset,
                       struct fuse_file_info *file)
{
    static const char *const dots[] = { ".", ".." };
    const struct ckptfs_node *folder = enter(request, inode), *node;
    char listing[4096];
    size_t used = 0, room = size < sizeof listing ? size : sizeof listing;
    (void)file;
    if (!folder)
        return;
    for (size_t index = (size_t)offset; (node = index < 2 ? folder : ckptfs_entry(folder, index - 2));
         index++) {
        struct stat status;
        ckptfs_stat(node, &status);
        size_t needed =
            fuse_add_direntry(request, listing + used, room - used,
                              index < 2 ? dots[index] : ckptfs_name(node), &status, (off_t)index + 1);
        if (needed > room - used)
            break;
        used += needed;
    }
    fuse_reply_buf(request, listing, used);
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
    struct ckptfs_reader *reader = ckptfs_reader_open(node_of(request, inode), &error);
    if (!reader) {
        reply_failure(request, &error);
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
    .getattr = on_getattr,
    .readlink = on_readlink,
    .readdir = on_readdir,
    .open = on_open,
    .read = on_read,
    .release = on_release,
};
