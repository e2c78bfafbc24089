/* Where weights are saved twice, as masters and as working copies, a file of another step or run shows. */
#pragma once

#include "format/format.h"

/* Compares a few short runs for each of the catalog's ranks, and with `probes_every_file` one for each file
 * that those miss. Fails if half of a file's runs differ: a script may have changed one weight in place. */
bool working_copies_check(struct loader *loader, bool probes_every_file);
/* Reports a master that was found to differ from its working copy at an element. Returns false. */
bool working_copies_disagree(const char *name, const struct array *master, const struct array *working_copy,
                             uint64_t index, struct error *error);
