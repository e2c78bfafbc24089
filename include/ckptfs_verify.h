/* Verifying a checkpoint that ckptfs_open may refuse. */
#ifndef CKPTFS_VERIFY_H
#define CKPTFS_VERIFY_H

#include "ckptfs.h"

/* As ckptfs_verify, but it needs no base model or config, and a checkpoint that cannot be opened is a finding
 * rather than a failure. */
char *ckptfs_verify_source(const char *source, const struct ckptfs_options *options,
                           struct ckptfs_error *error);

#endif
