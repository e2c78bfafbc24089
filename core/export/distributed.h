/* One task's part in an export across machines. The tasks meet only in a hidden folder beside the target,
 * and rely on nothing but its renames: no lock, and no task waits. */
#pragma once

#include "export/launcher.h"
#include "export/share.h"
#include "export/staging.h"

/* Takes a planned share and a planned staging. */
bool distributed_export(const struct share *share, struct staging *staging, const struct task *task,
                        bool *is_complete, struct error *error);
