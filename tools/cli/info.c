#include "cli.h"

#include <stdlib.h>

int run_info(struct invocation *invocation)
{
    struct ckptfs_error error;
    OPENED *checkpoint = ckptfs_open(invocation->operands[0], &invocation->options, &error);
    char *json = checkpoint ? ckptfs_describe(checkpoint, invocation->wants_tensors, &error) : NULL;
    if (!json)
        return report_error(&error);
    if (invocation->wants_json)
        fputs(json, stdout);
    else
        print_description(json);
    free(json);
    return CKPTFS_OK;
}
