/* A task's word that its share is on disk. It carries the task's parts of the checksums that straddle
 * shares, so that the last task checks them without reading the source again. */
#pragma once

#include "export/share.h"

/* These are in `folder`, and name `share->target` in their errors. A receipt appears whole and flushed. */
bool receipt_write(const struct share *share, int folder, unsigned rank, const member_list *members,
                   struct error *error);
bool receipt_exists(int folder, unsigned rank);
/* Sets `has_finished[rank]` for each receipt in the folder `name`, which may be gone. */
bool receipts_list(const struct share *share, int holder, const char *name, bool *has_finished,
                   unsigned tasks, struct error *error);
/* Puts every task's parts together. */
bool receipts_join(const struct share *share, int folder, unsigned tasks, struct checksums *checksums,
                   struct error *error);
