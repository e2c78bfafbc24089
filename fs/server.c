/* The life of a FUSE session: options, mounting, the loop and unmounting. */
#include "arguments.h"
#include "operations.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysmacros.h>
#include <unistd.h>

/* Threads also wait on the source's storage, so there are more than processors. */
enum { LEAST_THREADS = 4 };

bool server_fail(struct ckptfs_error *error, const char *hint, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    snprintf(error->hint, sizeof error->hint, "%s", hint);
    ckptfs_make_printable(error->message);
    error->status = CKPTFS_FAILED;
    return false;
}

static int loop(struct fuse_session *session, unsigned threads)
{
#if FUSE_USE_VERSION >= FUSE_MAKE_VERSION(3, 12)
    struct fuse_loop_config *config = fuse_loop_cfg_create();
    if (!config)
        return -ENOMEM;
    fuse_loop_cfg_set_max_threads(config, threads);
    int result = fuse_session_loop_mt(session, config);
    fuse_loop_cfg_destroy(config);
    return result;
#else
    return fuse_session_loop_mt(session, &(struct fuse_loop_config){ .max_idle_threads = threads });
#endif
}

/* Asks for nothing that the daemon would have to answer. */
static dev_t device_at(const char *path)
{
    struct statx status;
    return statx(AT_FDCWD, path, AT_STATX_DONT_SYNC | AT_NO_AUTOMOUNT, 0, &status) == 0
               ? makedev(status.stx_dev_major, status.stx_dev_minor)
               : 0;
}

static bool serve(struct fuse_session *session, struct mount *mount, struct ckptfs_error *error)
{
    const struct server_options *options = mount->options;
    if (fuse_session_mount(session, options->mount_point) != 0)
        return server_explain_refusal(options->mount_point, error);
    mount->device = device_at(options->mount_point);
    options->on_mounted(options->context);
    unsigned threads = ckptfs_threads(mount->checkpoint);
    int result =
        loop(session, options->has_fixed_threads || threads > LEAST_THREADS ? threads : LEAST_THREADS);
    /* libfuse unmounts by name, and after a lazy unmount the name may be another mount's. */
    bool is_signalled = result > 0;
    if (!is_signalled || device_at(options->mount_point) == mount->device)
        fuse_session_unmount(session);
    return result >= 0 || server_fail(error, "", "%s: the connection to the kernel failed: %s",
                                      options->mount_point, strerror(-result));
}

bool server_run(struct ckptfs *checkpoint, const struct server_options *options, struct ckptfs_error *error)
{
    struct mount mount = { .checkpoint = checkpoint, .options = options, .has_opened = ATOMIC_FLAG_INIT };
    struct fuse_args arguments = FUSE_ARGS_INIT(0, NULL);
    if (ckptfs_reads_below(checkpoint, options->mount_point))
        return server_fail(error, "Mount it on an empty folder.",
                           "%s: holds files of the checkpoint, which a mount there would hide",
                           options->mount_point);
    if (!arguments_build(options, &arguments) || pthread_key_create(&mount.reply_buffer, free) != 0)
        return server_fail(error, "", "out of memory");
    struct fuse_session *session =
        fuse_session_new(&arguments, &mount_operations, sizeof mount_operations, &mount);
    fuse_opt_free_args(&arguments);
    if (!session) {
        server_fail(error, "-o takes FUSE's options and those that `ckptfs --help` lists.",
                    "an option of -o is not known");
        error->status = CKPTFS_USAGE;
        return false;
    }
    bool is_done = fuse_set_signal_handlers(session) == 0 ? serve(session, &mount, error)
                                                          : server_fail(error, "", "cannot handle signals");
    fuse_remove_signal_handlers(session);
    fuse_session_destroy(session);
    return is_done;
}
