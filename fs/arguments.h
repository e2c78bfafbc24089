/* From the options of -o to those that libfuse takes. */
#pragma once

#include "server.h"

#include <fuse_opt.h>

/* Fails only for lack of memory. */
bool arguments_build(const struct server_options *options, struct fuse_args *arguments);
