/* The checksums that cover what an export is made from, and no others. */
#pragma once

#include "export/share.h"

/* Lists the members that the share's bytes come from. It follows the recipes rather than the reads, so that
 * nothing escapes through a cache or another device. */
bool source_check_list(const struct share *share, struct checksums *checksums, struct error *error);
/* Fails if a member that has been seen whole is damaged. */
bool source_check_seen(const struct share *share, struct checksums *checksums, struct error *error);
/* The same, after reading the rest of each. */
bool source_check_finish(const struct share *share, struct checksums *checksums, struct error *error);
