/* Shows a folder as a network filesystem would: each operation takes a round trip, many can be under way at
 * once, a listing brings the attributes along, and those are cached for a minute, as an old file's are.
 *
 *     slow-fuse MICROSECONDS SOURCE DIR
 *
 * Serves in the background until DIR is unmounted. The attribute user.served of DIR counts the bytes read. */

#define FUSE_USE_VERSION 31

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { REQUEST_BYTES = 1 << 20, MOST_UNDER_WAY = 128, CACHE_SECONDS = 60 };

static int source;
static useconds_t latency;
static _Atomic uint64_t served_bytes;

/* Takes the round trip, and gives the path within the source. */
static const char *travel(const char *path)
{
    if (latency)
        usleep(latency);
    return path[1] ? path + 1 : ".";
}

static void *on_init(struct fuse_conn_info *connection, struct fuse_config *config)
{
    connection->max_write = REQUEST_BYTES;
    connection->max_background = connection->congestion_threshold = MOST_UNDER_WAY;
    connection->want &= ~(unsigned)(FUSE_CAP_READDIRPLUS_AUTO | FUSE_CAP_AUTO_INVAL_DATA);
    config->entry_timeout = config->attr_timeout = config->negative_timeout = CACHE_SECONDS;
    config->use_ino = config->kernel_cache = 1;
    return NULL;
}

static int on_getattr(const char *path, struct stat *status, struct fuse_file_info *file)
{
    (void)file;
    return fstatat(source, travel(path), status, 0) == 0 ? 0 : -errno;
}

static int on_readdir(const char *path, void *listing, fuse_fill_dir_t add, off_t offset,
                      struct fuse_file_info *file, enum fuse_readdir_flags flags)
{
    (void)file;
    (void)flags;
    DIR *folder = fdopendir(openat(source, travel(path), O_RDONLY | O_DIRECTORY));
    if (!folder)
        return -errno;
    struct stat status;
    seekdir(folder, offset);
    for (const struct dirent *entry; (entry = readdir(folder));)
        if (fstatat(dirfd(folder), entry->d_name, &status, 0) == 0 &&
            add(listing, entry->d_name, &status, entry->d_off, FUSE_FILL_DIR_PLUS))
            break;
    return closedir(folder);
}

static int on_open(const char *path, struct fuse_file_info *file)
{
    int descriptor = openat(source, travel(path), O_RDONLY);
    file->fh = (uint64_t)descriptor;
    return descriptor < 0 ? -errno : 0;
}

static int on_read(const char *path, char *out, size_t size, off_t offset, struct fuse_file_info *file)
{
    travel(path);
    ssize_t got = pread((int)file->fh, out, size, offset);
    served_bytes += got > 0 ? (uint64_t)got : 0;
    return got < 0 ? -errno : (int)got;
}

static int on_release(const char *path, struct fuse_file_info *file)
{
    (void)path;
    return close((int)file->fh);
}

static int on_getxattr(const char *path, const char *name, char *value, size_t size)
{
    (void)path;
    (void)name;
    return snprintf(value, size, "%" PRIu64, served_bytes);
}

int main(int argc, char **argv)
{
    static const struct fuse_operations operations = { .init = on_init,
                                                       .getattr = on_getattr,
                                                       .readdir = on_readdir,
                                                       .open = on_open,
                                                       .read = on_read,
                                                       .release = on_release,
                                                       .getxattr = on_getxattr };
    if (argc != 4 || (source = open(argv[2], O_RDONLY | O_DIRECTORY)) < 0) {
        fputs("usage: slow-fuse MICROSECONDS SOURCE DIR\n", stderr);
        return 2;
    }
    latency = (useconds_t)strtoul(argv[1], NULL, 10);
    char options[64], *arguments[] = { argv[0], argv[3], "-o", options };
    snprintf(options, sizeof options, "ro,max_threads=%d", MOST_UNDER_WAY);
    return fuse_main(4, arguments, &operations, NULL);
}
