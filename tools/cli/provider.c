#include "provider.h"

#include "server.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

/* The child's state. */
struct service {
    const struct provider *provider;
    const char *source;
    struct ckptfs_options options;
    struct ckptfs *checkpoint;
    char latest[NAME_MAX + 1];
    int to_parent; /* -1 once it has been told */
};

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *position)
{
    (void)status;
    (void)type;
    (void)position;
    return remove(path);
}

static void remove_home(const struct provider *provider)
{
    if (nftw(provider->home, remove_entry, 8, FTW_DEPTH | FTW_PHYS | FTW_MOUNT) != 0 && errno != ENOENT)
        report(CKPTFS_FAILED, "cannot remove %s: %s", provider->home, strerror(errno));
}

static void announce(void *context)
{
    struct service *service = context;
    report_checkpoint(service->checkpoint, service->provider->model);
    if (write(service->to_parent, "", 1) != 1)
        raise(SIGTERM);
    close(service->to_parent);
    service->to_parent = -1;
}

static void on_error(void *context, const struct ckptfs_error *error)
{
    (void)context;
    report_error(error);
}

static bool reopen(struct service *service, struct ckptfs_error *error)
{
    ckptfs_close(service->checkpoint);
    service->checkpoint = ckptfs_open(service->source, &service->options, error);
    return service->checkpoint != NULL;
}

/* A lazily served run would show all its checkpoints, and the command is owed one model. */
static bool open_one_model(struct service *service, struct ckptfs_error *error)
{
    service->options.is_served_lazily = true;
    if (!reopen(service, error))
        return false;
    const struct ckptfs_node *root = ckptfs_root(service->checkpoint);
    if (!ckptfs_is_run(root))
        return true;
    const struct ckptfs_node *link = ckptfs_lookup(root, "latest");
    if (!link || !ckptfs_read_link(link, getpid(), service->latest, sizeof service->latest)) {
        server_fail(error, "Try again after its first save, or give --wait SECONDS.",
                    "%s: is a run that has no whole checkpoint yet", service->source);
        error->status = CKPTFS_INCOMPLETE;
        return false;
    }
    report(CKPTFS_OK, "%s is a run; using its latest checkpoint, %s", service->source, service->latest);
    service->options.tag = service->latest;
    return reopen(service, error);
}

/* The export checks for room before it writes. A signal may end it at any point: the parent clears up. */
static bool keep_export(struct service *service, struct ckptfs_error *error)
{
    sigset_t stop;
    report(CKPTFS_OK, "%s; writing a temporary copy there instead. Set TMPDIR to choose another disk.",
           error->message);
    service->options.is_served_lazily = false;
    service->options.hides_other_views = true;
    service->options.hides_param_groups = true;
    if (!reopen(service, error) || !ckptfs_export(service->checkpoint, service->provider->model, error))
        return false;
    sigemptyset(&stop);
    sigaddset(&stop, SIGTERM);
    sigprocmask(SIG_BLOCK, &stop, NULL);
    announce(service);
    close_checkpoint(&service->checkpoint);
    service->checkpoint = NULL;
    return sigwait(&stop, &(int){ 0 }) == 0;
}

static bool keep_model(struct service *service, struct ckptfs_error *error)
{
    struct server_options options = { .source = service->source,
                                      .mount_point = service->provider->model,
                                      .has_fixed_threads = service->options.threads > 0,
                                      .on_mounted = announce,
                                      .on_error = on_error,
                                      .context = service };
    if (!open_one_model(service, error))
        return false;
    return server_run(service->checkpoint, &options, error) ||
           (service->to_parent >= 0 && keep_export(service, error));
}

/* The model must outlast a command that handles the terminal's signals, but not a parent that was killed. */
static void tie_to_parent(pid_t parent)
{
    static const int ignored[] = { SIGINT, SIGQUIT, SIGHUP, SIGTTOU, SIGXFSZ };
    sigset_t none;
    setpgid(0, 0);
    for (size_t i = 0; i < sizeof ignored / sizeof *ignored; i++)
        signal(ignored[i], SIG_IGN);
    signal(SIGTERM, SIG_DFL);
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    if (getppid() != parent)
        raise(SIGTERM);
}

static int provide(const struct provider *provider, const struct invocation *invocation, int to_parent)
{
    struct ckptfs_error error;
    struct service service = { .provider = provider,
                               .source = invocation->operands[0],
                               .options = invocation->options,
                               .to_parent = to_parent };
    int status = keep_model(&service, &error) ? CKPTFS_OK : report_error(&error);
    signal(SIGTERM, SIG_IGN);
    ckptfs_close(service.checkpoint);
    remove_home(provider);
    return status;
}

static bool make_home(struct provider *provider, const char *temporary)
{
    char above[PATH_MAX], home[PATH_MAX];
    if (!realpath(temporary, above))
        return false;
    errno = ENAMETOOLONG;
    if (snprintf(home, sizeof home, "%s/ckptfs-XXXXXX", above) >= PATH_MAX || !mkdtemp(home))
        return false;
    memcpy(provider->home, home, sizeof home);
    snprintf(provider->model, sizeof provider->model, "%s/model", home);
    return mkdir(provider->model, S_IRWXU) == 0;
}

int provider_start(struct provider *provider, struct invocation *invocation)
{
    const char *chosen = getenv("TMPDIR"), *temporary = chosen && *chosen ? chosen : "/tmp";
    *provider = (struct provider){ .announcement = -1 };
    if (!make_home(provider, temporary))
        return report(CKPTFS_FAILED, "cannot make a folder in %s: %s; set TMPDIR to another", temporary,
                      strerror(errno));
    int ends[2];
    pid_t parent = getpid(), child = pipe2(ends, O_CLOEXEC) == 0 ? fork() : -1;
    if (child < 0)
        return report(CKPTFS_FAILED, "cannot start a process: %s", strerror(errno));
    if (!child) {
        close(ends[0]);
        tie_to_parent(parent);
        exit(provide(provider, invocation, ends[1]));
    }
    close(ends[1]);
    provider->process = child;
    provider->announcement = ends[0];
    return CKPTFS_OK;
}

/* The signal is repeated, since libfuse misses one that comes just before it starts to wait. */
static int end_process(pid_t process)
{
    static const struct timespec patience = { .tv_nsec = 100 * 1000 * 1000 };
    sigset_t child_ended;
    int status = 0;
    sigemptyset(&child_ended);
    sigaddset(&child_ended, SIGCHLD);
    while (waitpid(process, &status, WNOHANG) == 0) {
        kill(process, SIGTERM);
        sigtimedwait(&child_ended, NULL, &patience);
    }
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

int provider_stop(struct provider *provider)
{
    struct ckptfs_error ignored; /* it is still mounted only if the child was killed */
    int status = provider->process ? end_process(provider->process) : -1;
    if (provider->announcement >= 0)
        close(provider->announcement);
    if (*provider->home) {
        server_unmount(provider->model, &ignored);
        remove_home(provider);
    }
    return status;
}
