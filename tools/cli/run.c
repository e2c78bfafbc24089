/* `ckptfs run`. Signals are blocked and taken in turn, so that none can skip the cleaning up. */
#include "provider.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

/* As shells report them. */
enum { STATUS_CANNOT_EXECUTE = 126, STATUS_NOT_FOUND = 127, STATUS_OF_SIGNAL_0 = 128 };

struct signals {
    sigset_t taken, blocked_before;
};

static void block_signals(struct signals *signals)
{
    static const int passed_on[] = { SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2 };
    signal(SIGCHLD, SIG_DFL); /* if it is ignored, children leave no status */
    sigemptyset(&signals->taken);
    sigaddset(&signals->taken, SIGCHLD);
    for (size_t i = 0; i < sizeof passed_on / sizeof *passed_on; i++) {
        struct sigaction before;
        if (sigaction(passed_on[i], NULL, &before) == 0 && before.sa_handler != SIG_IGN) /* as under nohup */
            sigaddset(&signals->taken, passed_on[i]);
    }
    sigprocmask(SIG_BLOCK, &signals->taken, &signals->blocked_before);
}

/* Returns 0 once the model is readable, -1 if it never will be, or the signal that came first. */
static int await_model(const struct provider *provider, const struct signals *signals)
{
    sigset_t stops = signals->taken;
    sigdelset(&stops, SIGCHLD);
    struct pollfd sources[] = { { .fd = signalfd(-1, &stops, SFD_CLOEXEC), .events = POLLIN },
                                { .fd = provider->announcement, .events = POLLIN } };
    char announcement;
    while (poll(sources, 2, -1) < 0 && errno == EINTR)
        continue;
    if (sources[0].fd >= 0)
        close(sources[0].fd);
    if (sources[0].revents)
        return sigwaitinfo(&stops, NULL);
    return read(provider->announcement, &announcement, 1) == 1 ? 0 : -1;
}

static char *substitute(const char *word, const char *model)
{
    char *text = NULL;
    size_t size;
    FILE *stream = open_memstream(&text, &size);
    if (!stream)
        return NULL;
    for (const char *mark; (mark = strstr(word, "{}")); word = mark + 2)
        fprintf(stream, "%.*s%s", (int)(mark - word), word, model);
    fputs(word, stream);
    fclose(stream);
    return text;
}

/* Returns 0, or an errno. */
static int spawn(const char *const *words, size_t count, const char *model, const sigset_t *blocked,
                 pid_t *child)
{
    char **arguments = calloc(count + 1, sizeof *arguments);
    size_t made = 0;
    int cause = ENOMEM;
    posix_spawnattr_t attributes;
    while (arguments && made < count && (arguments[made] = substitute(words[made], model)))
        made++;
    if (made && made == count && posix_spawnattr_init(&attributes) == 0) {
        posix_spawnattr_setsigmask(&attributes, blocked);
        posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
        cause = posix_spawnp(child, arguments[0], NULL, &attributes, arguments, environ);
        posix_spawnattr_destroy(&attributes);
    }
    while (made)
        free(arguments[--made]);
    free(arguments);
    return cause;
}

static int await_command(pid_t child, const struct signals *signals)
{
    int status = 0;
    while (waitpid(child, &status, WNOHANG) == 0) {
        siginfo_t origin;
        int number = sigwaitinfo(&signals->taken, &origin);
        /* The terminal has sent its keys' signals to the command already. */
        if (number > 0 && number != SIGCHLD && (origin.si_code != SI_KERNEL || number == SIGHUP))
            kill(child, number);
    }
    return WIFEXITED(status) ? WEXITSTATUS(status) : STATUS_OF_SIGNAL_0 + WTERMSIG(status);
}

static int run_command(const struct invocation *invocation, const char *model, const struct signals *signals)
{
    const char *const *words = invocation->operands + 1;
    pid_t child;
    int cause = spawn(words, invocation->operand_count - 1, model, &signals->blocked_before, &child);
    if (!cause)
        return await_command(child, signals);
    report(CKPTFS_FAILED, "cannot run %s: %s", words[0], strerror(cause));
    return cause == ENOENT ? STATUS_NOT_FOUND : STATUS_CANNOT_EXECUTE;
}

int run_program(struct invocation *invocation)
{
    struct signals signals;
    struct provider provider;
    block_signals(&signals);
    int status = provider_start(&provider, invocation);
    int obstacle = status == CKPTFS_OK ? await_model(&provider, &signals) : 0;
    if (status == CKPTFS_OK && !obstacle)
        status = run_command(invocation, provider.model, &signals);
    int provider_status = provider_stop(&provider);
    if (obstacle > 0)
        return STATUS_OF_SIGNAL_0 + obstacle;
    if (obstacle < 0)
        return provider_status > 0 ? provider_status
                                   : report(CKPTFS_FAILED, "the process that serves the model died");
    return status;
}
