#include "cli.h"
#include "server.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

static int run_unmount(struct invocation *invocation)
{
    struct ckptfs_error error;
    return server_unmount(invocation->operands[0], &error) ? CKPTFS_OK : report_error(&error);
}

static const struct ckptfs_node *find_file(const struct ckptfs *checkpoint, const char *path,
                                           struct ckptfs_error *error)
{
    const struct ckptfs_node *node = ckptfs_root(checkpoint);
    char *copy = strdup(path), *rest;
    struct stat status;
    for (const char *name = copy ? strtok_r(copy, "/", &rest) : NULL; name && node;
         name = strtok_r(NULL, "/", &rest))
        if (strcmp(name, ".") != 0)
            node = ckptfs_enter(node, error) ? ckptfs_lookup(node, name) : NULL;
    free(copy);
    if (node)
        ckptfs_stat(node, &status);
    return node && S_ISREG(status.st_mode) ? node : NULL;
}

static int run_cat(struct invocation *invocation)
{
    static char buffer[1 << 20];
    struct ckptfs_error error = { 0 };
    invocation->options.hides_other_views = !strstr(invocation->operands[1], ".ckptfs");
    OPENED *checkpoint = ckptfs_open(invocation->operands[0], &invocation->options, &error);
    if (!checkpoint)
        return report_error(&error);
    report_checkpoint(checkpoint, NULL);
    const struct ckptfs_node *file = find_file(checkpoint, invocation->operands[1], &error);
    if (error.status)
        return report_error(&error);
    if (!file)
        return report(CKPTFS_FAILED, "the model folder has no file %s; `ckptfs info` lists its files",
                      invocation->operands[1]);
    struct ckptfs_reader *reader = ckptfs_reader_open(file, &error);
    bool is_good = reader != NULL;
    size_t size = sizeof buffer;
    for (uint64_t offset = 0; is_good && size && !ferror(stdout); offset += size)
        if ((is_good = ckptfs_read(reader, offset, &size, buffer, &error)))
            fwrite(buffer, 1, size, stdout);
    ckptfs_reader_close(reader);
    return is_good ? CKPTFS_OK : report_error(&error);
}

const struct command commands[] = {
    { "mount", "SRC DIR", "show the checkpoint SRC as a model folder at DIR", MOUNT, 2, run_mount },
    { "unmount", "DIR", "unmount DIR, or say which processes keep it busy", UNMOUNT, 1, run_unmount },
    { "export", "SRC DIR", "write the same folder to disk, without FUSE", EXPORT, 2, run_export },
    { "run", "SRC -- CMD {}", "run CMD with {} as the model folder, then clean up", RUN, 2, run_program },
    { "cat", "SRC FILE", "write one of the folder's files to standard output", CAT, 2, run_cat },
    { "info", "SRC", "describe the checkpoint", INFO, 1, run_info },
    { "verify", "SRC", "read everything, and report damage, NaN and Inf", VERIFY, 1, run_verify },
    { "diff", "A B", "compare two checkpoints or model folders, tensor by tensor", DIFF, 2, run_diff },
    { 0 },
};

/* A source that stays open survives its deletion, and a checkpoint may have thousands. */
static void raise_descriptor_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

/* A source file would otherwise get a closed stream's number, and the daemon redirects those. They stay
 * unwritable, so that lost output is still an error. */
static void reserve_standard_descriptors(void)
{
    int descriptor;
    do
        descriptor = open("/dev/null", O_RDONLY);
    while (descriptor >= 0 && descriptor <= STDERR_FILENO);
    if (descriptor >= 0)
        close(descriptor);
}

int main(int count, char **arguments)
{
    static struct invocation invocation;
    int status = CKPTFS_OK;
    reserve_standard_descriptors();
    raise_descriptor_limit();
    if (strncmp(program_invocation_short_name, "mount.", strlen("mount.")) == 0)
        return run_mount_helper(count, arguments);
    if (count == 5 && strcmp(arguments[1], "--complete") == 0) {
        print_completions(arguments[2], arguments[3], arguments[4]);
        return CKPTFS_OK;
    }
    if (!invocation_parse(&invocation, count, arguments))
        return CKPTFS_USAGE;
    if (invocation.wants_help)
        print_help(invocation.command);
    else if (invocation.wants_version)
        printf("ckptfs %s (%s)\n", ckptfs_version(), ckptfs_kernels());
    else
        status = invocation.command->run(&invocation);
    if (fflush(stdout) != 0 || ferror(stdout))
        return report(CKPTFS_FAILED, "cannot write to standard output: %s", strerror(errno));
    return status;
}
