/* Where weights are saved twice, as masters and as working copies, a file of another step or run shows. */
#pragma once

#include "format/format.h"

struct disagreement {
    const char *name; /* of a tensor; NULL if the files agree */
    const struct file *masters, *working_copies;
    bool is_total; /* one file has every working copy, and no file of masters agrees with it */
};

/* Compares a few short runs for each of the catalog's ranks, and with `probes_every_file` one for each file
 * of working copies. A file disagrees if half of its runs do: a script may have changed a weight in place. */
bool working_copies_compare(struct loader *loader, bool probes_every_file, struct disagreement *found);
/* Fails if there is a disagreement. */
bool working_copies_refuse(const struct disagreement *found, struct error *error);
