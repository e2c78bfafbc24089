/* A FUSE server that does no work: the fastest that any mount can be read through the page cache.
 *
 *     idle-fuse SIZE_BYTES DIR
 *
 * Serves DIR/model.safetensors in the background until DIR is unmounted. */

#define FUSE_USE_VERSION 35

#include <errno.h>
#include <fuse_lowlevel.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { FILE_INODE = FUSE_ROOT_ID + 1, REQUEST_BYTES = 1 << 20 };

static const double CACHE_SECONDS = 3600;
static _Alignas(4096) char reply_bytes[REQUEST_BYTES];

static off_t file_bytes(fuse_req_t request)
{
    return *(const off_t *)fuse_req_userdata(request);
}

static struct stat attributes(fuse_req_t request, fuse_ino_t inode)
{
    if (inode == FUSE_ROOT_ID)
        return (struct stat){ .st_ino = inode, .st_mode = S_IFDIR | 0555, .st_nlink = 2 };
    off_t size = file_bytes(request);
    return (struct stat){ .st_ino = inode, .st_mode = S_IFREG | 0444, .st_nlink = 1, .st_size = size };
}

static void on_init(void *userdata, struct fuse_conn_info *connection)
{
    (void)userdata;
    connection->max_write = REQUEST_BYTES; /* libfuse derives the largest read from this */
}

static void on_lookup(fuse_req_t request, fuse_ino_t parent, const char *name)
{
    if (parent != FUSE_ROOT_ID || strcmp(name, "model.safetensors") != 0) {
        fuse_reply_err(request, ENOENT);
        return;
    }
    struct fuse_entry_param entry = {
        .ino = FILE_INODE,
        .attr = attributes(request, FILE_INODE),
        .attr_timeout = CACHE_SECONDS,
        .entry_timeout = CACHE_SECONDS,
    };
    fuse_reply_entry(request, &entry);
}

static void on_getattr(fuse_req_t request, fuse_ino_t inode, struct fuse_file_info *file)
{
    (void)file;
    struct stat status = attributes(request, inode);
    fuse_reply_attr(request, &status, CACHE_SECONDS);
}

static void on_open(fuse_req_t request, fuse_ino_t inode, struct fuse_file_info *file)
{
    (void)inode;
    file->keep_cache = 1;
    fuse_reply_open(request, file);
}

static void on_read(fuse_req_t request, fuse_ino_t inode, size_t size, off_t offset,
                    struct fuse_file_info *file)
{
    (void)inode;
    (void)file;
    if (size > sizeof reply_bytes) {
        fuse_reply_err(request, EIO);
        return;
    }
    size_t left = offset < file_bytes(request) ? (size_t)(file_bytes(request) - offset) : 0;
    fuse_reply_buf(request, reply_bytes, size < left ? size : left);
}

static const struct fuse_lowlevel_ops operations = {
    .init = on_init,
    .lookup = on_lookup,
    .getattr = on_getattr,
    .open = on_open,
    .read = on_read,
};

static int serve(struct fuse_session *session, const char *folder)
{
    if (fuse_session_mount(session, folder) != 0)
        return 1;
    struct fuse_loop_config threads = { .max_idle_threads = 10 };
    int failed = fuse_daemonize(0) != 0 || fuse_session_loop_mt(session, &threads) != 0;
    fuse_session_unmount(session);
    return failed;
}

int main(int argc, char **argv)
{
    off_t size = argc == 3 ? strtoll(argv[1], NULL, 10) : 0;
    if (size <= 0) {
        fputs("usage: idle-fuse SIZE_BYTES DIR\n", stderr);
        return 2;
    }
    memset(reply_bytes, 1, sizeof reply_bytes); /* untouched pages would all be the one zero page */

    struct fuse_args arguments = FUSE_ARGS_INIT(1, argv);
    struct fuse_session *session = fuse_session_new(&arguments, &operations, sizeof operations, &size);
    fuse_opt_free_args(&arguments);
    if (!session)
        return 1;
    int status = serve(session, argv[2]);
    fuse_session_destroy(session);
    return status;
}
