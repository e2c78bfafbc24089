#include "cli.h"
#include "progress_bar.h"

#include <signal.h>

static struct ckptfs *volatile exporting;
static volatile sig_atomic_t caught_signal;

static void interrupt_export(int number)
{
    caught_signal = number;
    ckptfs_interrupt(exporting);
}

static void handle_stop_signals(void (*handler)(int))
{
    static const int numbers[] = { SIGINT, SIGTERM, SIGHUP };
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) {
        struct sigaction before;
        if (sigaction(numbers[i], NULL, &before) == 0 && before.sa_handler != SIG_IGN) /* as under nohup */
            sigaction(numbers[i], &(struct sigaction){ .sa_handler = handler }, NULL);
    }
}

int run_export(struct invocation *invocation)
{
    struct ckptfs_error error;
    invocation->options.hides_other_views = true;
    progress_bar_start(&invocation->options, "exporting");
    invocation->options.hides_param_groups |= !invocation->wants_param_groups;
    OPENED *checkpoint = exporting = ckptfs_open(invocation->operands[0], &invocation->options, &error);
    if (!checkpoint)
        return report_error(&error);
    signal(SIGXFSZ, SIG_IGN); /* a file size limit is then a failed write, which cleans up */
    handle_stop_signals(interrupt_export);
    const char *target = invocation->operands[1];
    bool is_complete = true;
    bool is_done = invocation->is_distributed ? ckptfs_export_share(checkpoint, target, &is_complete, &error)
                                              : ckptfs_export(checkpoint, target, &error);
    handle_stop_signals(SIG_DFL);
    progress_bar_end();
    if (is_done && !is_complete)
        return report(CKPTFS_OK, "%s: this task's share is written; the last task makes the folder appear",
                      target);
    if (is_done) {
        report_checkpoint(checkpoint, target);
        return CKPTFS_OK;
    }
    int status = report_error(&error);
    if (caught_signal)
        raise(caught_signal);
    return status;
}
