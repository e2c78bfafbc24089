#include "cli.h"

int run_verify(struct invocation *invocation)
{
    return report(CKPTFS_FAILED, "%s is not supported yet", invocation->command->name);
}
