#include "arguments.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>

static bool has_no_effect(const char *option)
{
    static const char *const patterns[] = {
        /* They speak to mount(8) or systemd, which pass them on all the same. */
        "@(defaults|auto|noauto|nofail|_netdev|silent|loud)",
        "?(no)@(user|users|owner|group)",
        "@([xX]-|comment=|helper=|uhelper=)*",
        /* Nothing is written, not even the time of a read. */
        "?(no)@(relatime|strictatime|diratime|lazytime|iversion|mand)",
        /* The mount is never writable or privileged, and is always cleared when its daemon dies. */
        "@(rw|suid|dev|auto_unmount)",
    };
    for (size_t i = 0; i < sizeof patterns / sizeof *patterns; i++)
        if (fnmatch(patterns[i], option, FNM_EXTMATCH) == 0)
            return true;
    return false;
}

bool arguments_build(const struct server_options *options, struct fuse_args *arguments)
{
    char *list = NULL, *name;
    /* `mount -a` knows by this name that a line of fstab is mounted. */
    if (asprintf(&name, "fsname=%s", options->source) < 0)
        return false;
    ckptfs_make_printable(name);
    bool is_built = fuse_opt_add_opt_escaped(&list, name) == 0;
    for (size_t i = 0; is_built && i < options->fuse_option_count; i++)
        is_built = has_no_effect(options->fuse_options[i]) ||
                   fuse_opt_add_opt_escaped(&list, options->fuse_options[i]) == 0;
    /* These come last, to win. With allow_other, the kernel checks the modes that we report. */
    is_built = is_built && fuse_opt_add_opt(&list, "ro,default_permissions,subtype=ckptfs") == 0 &&
               fuse_opt_add_arg(arguments, "ckptfs") == 0 && fuse_opt_add_arg(arguments, "-o") == 0 &&
               fuse_opt_add_arg(arguments, list) == 0;
    free(name);
    free(list);
    return is_built;
}
