/* The command line. Each command returns its exit status. */
#pragma once

#include "ckptfs.h"

#include <stdio.h>

enum command_flag {
    MOUNT = 1,
    UNMOUNT = 2,
    EXPORT = 4,
    RUN = 8,
    CAT = 16,
    INFO = 32,
    VERIFY = 64,
    DIFF = 128
};

struct invocation {
    const struct command *command;
    const char **operands, **also, **fuse_options; /* each has room for all that the arguments hold */
    size_t operand_count, fuse_option_count;
    struct ckptfs_options options;
    bool is_foreground, is_distributed, wants_param_groups, wants_json, wants_tensors, wants_help,
        wants_version;
};

struct command {
    const char *name, *operands, *summary;
    enum command_flag flag;
    size_t operand_count;
    int (*run)(struct invocation *invocation);
};

/* Ends with an empty one. */
extern const struct command commands[];

/* options.c. Prints what is wrong. The invocation borrows `arguments`, and changes them. */
bool invocation_parse(struct invocation *invocation, int count, char **arguments);

/* help.c */
void print_help(const struct command *command);
/* The words that may stand where `word` is being typed, a line each, with any description after a tab. None
 * means a path. `command_name` is empty while it is the word being typed. */
void print_completions(const char *command_name, const char *previous, const char *word);

/* mount_helper.c. The whole program, when mount(8) starts it as mount.ckptfs. */
int run_mount_helper(int count, char **arguments);

/* report.c */
int report_error(const struct ckptfs_error *error);
/* Prints a message that may hold text from a checkpoint or a path, and returns `status`. */
int report(enum ckptfs_status status, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* To standard error: that a run's latest checkpoint was taken, one line on the model unless `target` is
 * NULL, and any notes. */
void report_checkpoint(const struct ckptfs *checkpoint, const char *target);
/* The same facts at length, to standard output. */
void print_description(const char *json, const char *device);

int run_mount(struct invocation *invocation);
int run_export(struct invocation *invocation);
int run_program(struct invocation *invocation);
int run_info(struct invocation *invocation);
int run_verify(struct invocation *invocation);
int run_diff(struct invocation *invocation);

static inline void close_checkpoint(struct ckptfs **checkpoint)
{
    ckptfs_close(*checkpoint);
}

#define OPENED __attribute__((cleanup(close_checkpoint))) struct ckptfs
