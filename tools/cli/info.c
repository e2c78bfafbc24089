#include "cli.h"

#include <stdlib.h>

static int describe(const struct ckptfs *checkpoint, const struct invocation *invocation)
{
    struct ckptfs_error error;
    char *json = ckptfs_describe(checkpoint, invocation->wants_tensors, &error);
    if (!json)
        return report_error(&error);
    if (invocation->wants_json)
        fputs(json, stdout);
    else
        print_description(json, ckptfs_device_name(checkpoint));
    free(json);
    return CKPTFS_OK;
}

/* A run whose latest checkpoint cannot be opened still has the others to list. */
static void describe_run_alone(const struct invocation *invocation)
{
    struct ckptfs_error ignored;
    struct ckptfs_options options = invocation->options;
    options.is_served_lazily = true;
    options.wait_seconds = 0;
    OPENED *run = ckptfs_open(invocation->operands[0], &options, &ignored);
    if (run && ckptfs_is_run(ckptfs_root(run)))
        describe(run, invocation);
}

int run_info(struct invocation *invocation)
{
    struct ckptfs_error error;
    invocation->options.lists_checkpoints = true;
    OPENED *checkpoint = ckptfs_open(invocation->operands[0], &invocation->options, &error);
    if (checkpoint)
        return describe(checkpoint, invocation);
    describe_run_alone(invocation);
    return report_error(&error);
}
