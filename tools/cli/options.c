/* One table gives the options to getopt, to `-o`, to --help and to the shells. */
#include "options.h"

#include <getopt.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { FIRST_LONG_CODE = 256 };

#define FIELD(name) offsetof(struct invocation, name)

const struct setting settings[] = {
    { "dtype", "auto|master|fp32|bf16|fp16", 0, READERS, TAKES_LIBRARY_VALUE, 0,
      "auto is what the trainer would have saved; master, the highest precision" },
    { "names", "hub|trained", 0, READERS, TAKES_LIBRARY_VALUE, 0,
      "as save_pretrained writes them, or as in the model's state_dict" },
    { "view", "model|master|optimizer|resume/plain|resume/fsdp|resume/deepspeed|adapter", 0, READERS,
      TAKES_LIBRARY_VALUE, 0, "put a folder of .ckptfs/ at the top" },
    { "base", "PATH|NAME", 0, READERS, TAKES_LIBRARY_VALUE, 0,
      "the model that training started from, for what the checkpoint lacks" },
    { "config", "PATH", 0, READERS, TAKES_LIBRARY_VALUE, 0, "use this config.json" },
    { "tokenizer", "PATH", 0, READERS, TAKES_LIBRARY_VALUE, 0, "use the tokenizer in this folder" },
    { "adapter-config", "PATH", 0, READERS, TAKES_LIBRARY_VALUE, 0,
      "the LoRA adapter's settings, where the trainer did not save them" },
    { "lora-alpha", "N", 0, READERS, TAKES_LIBRARY_VALUE, 0,
      "the same for a plain LoRA, which needs only its alpha" },
    { "strip-prefix", "TEXT", 0, READERS, TAKES_LIBRARY_VALUE, 0,
      "remove a wrapper of your own from the front of the names" },
    { "tag", "NAME", 0, READERS, TAKES_LIBRARY_VALUE, 0,
      "a DeepSpeed tag, a Megatron iteration, or a run's latest, best or checkpoint-N" },
    { "key", "PATH", 0, READERS, TAKES_LIBRARY_VALUE, 0,
      "the model to take from a checkpoint that holds several" },
    { "also", "DIR", 0, READERS, TAKES_FOLDER, 0,
      "another folder with more ranks of the same checkpoint; may be repeated" },
    { "max-shard-size", "SIZE|none", 0, READERS, TAKES_LIBRARY_VALUE, 0, "where files split (50GB)" },
    { "average", "last:N|NAME,...", 0, READERS, TAKES_LIBRARY_VALUE, 0,
      "the mean of several checkpoints of a run" },
    { "wait", "SECONDS", 0, READERS, TAKES_LIBRARY_VALUE, 0,
      "wait this long for a checkpoint that is still being written" },
    { "plain", NULL, 0, READERS, TAKES_NOTHING, FIELD(options.hides_param_groups), "hide param_groups/" },
    { "threads", "N", 0, READERS, TAKES_LIBRARY_VALUE, 0,
      "how many threads rebuild bytes (one per processor, up to 16)" },
    { "device", "auto|cpu|cuda[:N]", 0, READERS, TAKES_LIBRARY_VALUE, 0, "where bytes are rebuilt" },
    { "gpu-memory", "SIZE", 0, READERS, TAKES_LIBRARY_VALUE, 0, "the most GPU memory to work in (512MiB)" },
    { "foreground", NULL, 'f', MOUNT, TAKES_NOTHING, FIELD(is_foreground),
      "stay in the foreground, and log to standard error" },
    { "options", "OPTION,...", 'o', MOUNT, TAKES_LIST, 0,
      "FUSE's options and those above, as in -o allow_other,dtype=bf16" },
    { "param-groups", NULL, 0, EXPORT, TAKES_NOTHING, FIELD(wants_param_groups), "also write param_groups/" },
    { "distributed", NULL, 0, EXPORT, TAKES_NOTHING, FIELD(is_distributed),
      "write one share, as a task of srun, mpirun or torchrun" },
    { "json", NULL, 0, INFO | VERIFY | DIFF, TAKES_NOTHING, FIELD(wants_json), "print JSON" },
    { "tensors", NULL, 0, INFO | DIFF, TAKES_NOTHING, FIELD(wants_tensors), "list every tensor" },
    { "help", NULL, 'h', ALL, TAKES_NOTHING, FIELD(wants_help), "show this help" },
    { "version", NULL, 'V', ALL, TAKES_NOTHING, FIELD(wants_version),
      "show the version, and the instruction set in use" },
    { 0 },
};

enum { SETTING_COUNT = sizeof settings / sizeof *settings - 1 };

static bool apply_mount_options(struct invocation *invocation, char *list);

static bool apply(struct invocation *invocation, const struct setting *setting, char *value)
{
    struct ckptfs_error ignored; /* the table says what is taken */
    if (setting->kind == TAKES_NOTHING && !value)
        return *(bool *)((char *)invocation + setting->flag) = true;
    if (setting->kind == TAKES_LIST)
        return apply_mount_options(invocation, value);
    if (setting->kind == TAKES_FOLDER && value && *value) {
        invocation->also[invocation->options.also_count++] = value;
        return true;
    }
    if (setting->kind == TAKES_LIBRARY_VALUE && value &&
        ckptfs_set_option(&invocation->options, setting->name, value, &ignored))
        return true;
    return !report(CKPTFS_USAGE, "--%s takes %s, not '%s'", setting->name,
                   setting->value ? setting->value : "no value", value ? value : "");
}

/* Cuts off the next item at a comma that no backslash escapes. */
static char *take_item(char **list)
{
    char *item = *list, *in = item, *out = item;
    for (; *in && *in != ','; *out++ = *in++)
        in += *in == '\\' && in[1];
    *list = *in ? in + 1 : NULL;
    *out = '\0';
    return item;
}

static const struct setting *find_mount_setting(const char *item, size_t size)
{
    for (const struct setting *setting = settings; setting->name; setting++) {
        bool is_same = setting->commands == READERS && strlen(setting->name) == size;
        for (size_t i = 0; is_same && i < size; i++)
            is_same = setting->name[i] == (item[i] == '_' ? '-' : item[i]);
        if (is_same)
            return setting;
    }
    return NULL;
}

static bool apply_mount_options(struct invocation *invocation, char *list)
{
    while (list) {
        char *item = take_item(&list), *equals = strchr(item, '=');
        const struct setting *setting = find_mount_setting(item, strcspn(item, "="));
        if (setting && !apply(invocation, setting, equals ? equals + 1 : NULL))
            return false;
        if (!setting && *item)
            invocation->fuse_options[invocation->fuse_option_count++] = item;
    }
    return true;
}

static bool read_options(struct invocation *invocation, int count, char **arguments, bool *is_given)
{
    struct option options[SETTING_COUNT + 1] = { 0 };
    /* Operands come in order, and we report mistakes. */
    char letters[2 * SETTING_COUNT + 3] = "-:", *letter = letters + 2;
    for (int i = 0; i < SETTING_COUNT; i++) {
        options[i] = (struct option){ settings[i].name, settings[i].value ? required_argument : no_argument,
                                      NULL, settings[i].letter ? settings[i].letter : FIRST_LONG_CODE + i };
        if (settings[i].letter)
            letter += sprintf(letter, settings[i].value ? "%c:" : "%c", settings[i].letter);
    }
    for (int code; (code = getopt_long(count, arguments, letters, options, NULL)) != -1;) {
        if (code == '?' || code == ':')
            return !report(CKPTFS_USAGE,
                           code == '?' ? "%s is not an option; see ckptfs --help" : "%s needs a value",
                           arguments[optind - 1]);
        if (code == 1)
            invocation->operands[invocation->operand_count++] = optarg;
        for (int i = 0; i < SETTING_COUNT; i++)
            if (code == options[i].val &&
                !(is_given[i] = apply(invocation, &settings[i], settings[i].value ? optarg : NULL)))
                return false;
    }
    while (optind < count)
        invocation->operands[invocation->operand_count++] = arguments[optind++];
    return true;
}

static bool choose_command(struct invocation *invocation)
{
    for (const struct command *command = commands; command->name && invocation->operand_count; command++)
        if (strcmp(invocation->operands[0], command->name) == 0) {
            invocation->command = command;
            invocation->operands++;
            invocation->operand_count--;
            return true;
        }
    if (invocation->wants_help || invocation->wants_version)
        return true;
    /* fstab leaves the word out. */
    if (invocation->operand_count == 2 &&
        (strchr(invocation->operands[0], '/') || access(invocation->operands[0], F_OK) == 0))
        return (invocation->command = &commands[0]) != NULL;
    if (invocation->operand_count)
        return !report(CKPTFS_USAGE, "%s is not a command; see ckptfs --help", invocation->operands[0]);
    return !report(CKPTFS_USAGE,
                   "give a command, as in `ckptfs mount checkpoint-10 /mnt/model`; see ckptfs --help");
}

bool invocation_parse(struct invocation *invocation, int count, char **arguments)
{
    size_t room = 1;
    bool is_given[SETTING_COUNT] = { 0 };
    for (int i = 0; i < count; i++)
        room += strlen(arguments[i]) + 1;
    const char **lists = calloc(3 * room, sizeof *lists);
    if (!lists)
        return !report(CKPTFS_FAILED, "out of memory");
    *invocation = (struct invocation){
        .also = lists, .operands = lists + room, .fuse_options = lists + 2 * room, .options.also = lists
    };
    if (!read_options(invocation, count, arguments, is_given) || !choose_command(invocation))
        return false;
    if (invocation->wants_help || invocation->wants_version)
        return true;

    const struct command *command = invocation->command;
    for (int i = 0; i < SETTING_COUNT; i++)
        if (is_given[i] && !(settings[i].commands & command->flag))
            return !report(CKPTFS_USAGE, "%s has no option --%s; see ckptfs %s --help", command->name,
                           settings[i].name, command->name);
    bool has_program = command->flag == RUN && invocation->operand_count > command->operand_count;
    return has_program || invocation->operand_count == command->operand_count ||
           !report(CKPTFS_USAGE, "usage: ckptfs %s %s [OPTION]...", command->name, command->operands);
}
