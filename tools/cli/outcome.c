#include "outcome.h"

#include "progress_bar.h"

#include <stdlib.h>

static void make_printable(cJSON *node)
{
    if (cJSON_IsString(node))
        ckptfs_make_printable(node->valuestring);
    for (cJSON *child = node->child; child; child = child->next)
        make_printable(child);
}

int print_outcome(char *json, const struct ckptfs_error *error, const struct invocation *invocation,
                  const char *verdict, outcome_printer *print)
{
    progress_bar_end();
    if (!json)
        return report_error(error);
    cJSON *parsed = cJSON_Parse(json);
    int status = cJSON_IsTrue(item_of(parsed, verdict)) ? CKPTFS_OK : CKPTFS_FAILED;
    if (!parsed) {
        report(CKPTFS_FAILED, "out of memory");
    } else if (invocation->wants_json) {
        fputs(json, stdout);
    } else {
        make_printable(parsed);
        print(parsed, invocation);
    }
    cJSON_Delete(parsed);
    free(json);
    return status;
}
