/* What verify and diff do with the library's report. */
#pragma once

#include "cli.h"
#include "items.h"

/* Every text in `report` is safe to show on a terminal. */
typedef void outcome_printer(const cJSON *report, const struct invocation *invocation);

/* Prints `json` as it is or through `print`, and frees it; if it is NULL, prints `error`. The exit status is
 * 0 only if the report's `verdict` is true. */
int print_outcome(char *json, const struct ckptfs_error *error, const struct invocation *invocation,
                  const char *verdict, outcome_printer *print);
