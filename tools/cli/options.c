/* One table gives the options to getopt, to `-o`, to --help and to the shells. */
#include "options.h"

#include <getopt.h>
#include <math.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

enum { MAX_THREADS = 256, FIRST_LONG_CODE = 256 };

static bool set_flag(struct invocation *invocation, void *field, char *value)
{
    (void)invocation;
    (void)value;
    return *(bool *)field = true;
}

static bool set_text(struct invocation *invocation, void *field, char *value)
{
    (void)invocation;
    *(char **)field = value;
    return *value;
}

static bool choose(const char *value, const char *const *choices, unsigned *chosen)
{
    for (*chosen = 0; choices[*chosen]; ++*chosen)
        if (strcmp(value, choices[*chosen]) == 0)
            return true;
    return false;
}

static bool set_dtype(struct invocation *invocation, void *field, char *value)
{
    (void)invocation;
    return choose(value, (const char *const[]){ "auto", "master", "fp32", "bf16", "fp16", NULL }, field);
}

static bool set_names(struct invocation *invocation, void *field, char *value)
{
    (void)invocation;
    return choose(value, (const char *const[]){ "hub", "trained", NULL }, field);
}

static bool set_view(struct invocation *invocation, void *field, char *value)
{
    (void)invocation;
    return choose(value,
                  (const char *const[]){ "model", "master", "optimizer", "resume/plain", "resume/fsdp",
                                         "resume/deepspeed", "adapter", NULL },
                  field);
}

static bool set_size(struct invocation *invocation, void *field, char *value)
{
    static const struct {
        const char *name;
        double bytes;
    } units[] = { { "", 1 },         { "B", 1 },        { "KB", 1e3 },     { "MB", 1e6 },    { "GB", 1e9 },
                  { "TB", 1e12 },    { "K", 1e3 },      { "M", 1e6 },      { "G", 1e9 },     { "T", 1e12 },
                  { "KiB", 0x1p10 }, { "MiB", 0x1p20 }, { "GiB", 0x1p30 }, { "TiB", 0x1p40 } };
    char *unit;
    double number = strtod(value, &unit);
    (void)invocation;
    *(uint64_t *)field = CKPTFS_NEVER_SPLIT;
    for (size_t i = 0; i < sizeof units / sizeof *units; i++)
        if (strcasecmp(unit + strspn(unit, " "), units[i].name) == 0 && number * units[i].bytes >= 1 &&
            number * units[i].bytes < 0x1p63)
            return (*(uint64_t *)field = (uint64_t)(number * units[i].bytes)) > 0;
    return strcmp(value, "none") == 0;
}

static bool set_threads(struct invocation *invocation, void *field, char *value)
{
    char *end;
    long number = strtol(value, &end, 10);
    (void)invocation;
    *(unsigned *)field = (unsigned)number;
    return !*end && number >= 1 && number <= MAX_THREADS;
}

static bool set_device(struct invocation *invocation, void *field, char *value)
{
    if (strncmp(value, "cuda:", 5) != 0) {
        invocation->options.cuda_index = 0;
        return choose(value, (const char *const[]){ "auto", "cpu", "cuda", NULL }, field);
    }
    size_t digits = strspn(value + 5, "0123456789");
    invocation->options.device = CKPTFS_DEVICE_CUDA;
    invocation->options.cuda_index = (unsigned)strtoul(value + 5, NULL, 10);
    return digits >= 1 && digits <= 4 && !value[5 + digits];
}

static bool set_positive(struct invocation *invocation, void *field, char *value)
{
    char *end;
    double number = *(double *)field = strtod(value, &end);
    (void)invocation;
    return !*end && number > 0 && isfinite(number);
}

static bool add_also(struct invocation *invocation, void *field, char *value)
{
    (void)field;
    invocation->also[invocation->options.also_count++] = value;
    return *value;
}

static bool set_mount_options(struct invocation *invocation, void *field, char *value);

#define FIELD(name) offsetof(struct invocation, name)

const struct setting settings[] = {
    { "dtype", "auto|master|fp32|bf16|fp16", 0, READERS, set_dtype, FIELD(options.dtype),
      "auto is what the trainer would have saved; master, the highest precision" },
    { "names", "hub|trained", 0, READERS, set_names, FIELD(options.names),
      "as save_pretrained writes them, or as in the model's state_dict" },
    { "view", "model|master|optimizer|resume/plain|resume/fsdp|resume/deepspeed|adapter", 0, READERS,
      set_view, FIELD(options.view), "put a folder of .ckptfs/ at the top" },
    { "base", "PATH|NAME", 0, READERS, set_text, FIELD(options.base),
      "the model that training started from, for what the checkpoint lacks" },
    { "config", "PATH", 0, READERS, set_text, FIELD(options.config), "use this config.json" },
    { "tokenizer", "PATH", 0, READERS, set_text, FIELD(options.tokenizer),
      "use the tokenizer in this folder" },
    { "adapter-config", "PATH", 0, READERS, set_text, FIELD(options.adapter_config),
      "the LoRA adapter's settings, where the trainer did not save them" },
    { "lora-alpha", "N", 0, READERS, set_positive, FIELD(options.lora_alpha),
      "the same for a plain LoRA, which needs only its alpha" },
    { "strip-prefix", "TEXT", 0, READERS, set_text, FIELD(options.strip_prefix),
      "remove a wrapper of your own from the front of the names" },
    { "tag", "NAME", 0, READERS, set_text, FIELD(options.tag),
      "a DeepSpeed tag, a Megatron iteration, or a run's latest, best or checkpoint-N" },
    { "key", "PATH", 0, READERS, set_text, FIELD(options.key),
      "the model to take from a checkpoint that holds several" },
    { "also", "DIR", 0, READERS, add_also, 0,
      "another folder with more ranks of the same checkpoint; may be repeated" },
    { "max-shard-size", "SIZE|none", 0, READERS, set_size, FIELD(options.max_shard_bytes),
      "where files split (50GB)" },
    { "average", "last:N|NAME,...", 0, READERS, set_text, FIELD(options.average),
      "the mean of several checkpoints of a run" },
    { "wait", "SECONDS", 0, READERS, set_positive, FIELD(options.wait_seconds),
      "wait this long for a checkpoint that is still being written" },
    { "plain", NULL, 0, READERS, set_flag, FIELD(options.hides_param_groups), "hide param_groups/" },
    { "threads", "N", 0, READERS, set_threads, FIELD(options.threads),
      "how many threads rebuild bytes (one per processor, up to 16)" },
    { "device", "auto|cpu|cuda[:N]", 0, READERS, set_device, FIELD(options.device),
      "where bytes are rebuilt" },
    { "gpu-memory", "SIZE", 0, READERS, set_size, FIELD(options.gpu_memory_bytes),
      "the most GPU memory to work in (512MiB)" },
    { "foreground", NULL, 'f', MOUNT, set_flag, FIELD(is_foreground),
      "stay in the foreground, and log to standard error" },
    { "options", "OPTION,...", 'o', MOUNT, set_mount_options, 0,
      "FUSE's options and those above, as in -o allow_other,dtype=bf16" },
    { "param-groups", NULL, 0, EXPORT, set_flag, FIELD(wants_param_groups), "also write param_groups/" },
    { "distributed", NULL, 0, EXPORT, set_flag, FIELD(is_distributed),
      "write one share, as a task of srun, mpirun or torchrun" },
    { "json", NULL, 0, INFO | VERIFY | DIFF, set_flag, FIELD(wants_json), "print JSON" },
    { "tensors", NULL, 0, INFO | DIFF, set_flag, FIELD(wants_tensors), "list every tensor" },
    { "help", NULL, 'h', ALL, set_flag, FIELD(wants_help), "show this help" },
    { "version", NULL, 'V', ALL, set_flag, FIELD(wants_version),
      "show the version, and the instruction set in use" },
    { 0 },
};

enum { SETTING_COUNT = sizeof settings / sizeof *settings - 1 };

static bool apply(struct invocation *invocation, const struct setting *setting, char *value)
{
    if ((value != NULL) == (setting->value != NULL) &&
        setting->apply(invocation, (char *)invocation + setting->field, value))
        return true;
    if (setting->apply != set_mount_options)
        report(CKPTFS_USAGE, "--%s takes %s, not '%s'", setting->name,
               setting->value ? setting->value : "no value", value ? value : "");
    return false;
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

static bool set_mount_options(struct invocation *invocation, void *field, char *value)
{
    (void)field;
    while (value) {
        char *item = take_item(&value), *equals = strchr(item, '=');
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
    char letters[2 * SETTING_COUNT + 3] = "-:",
                                     *letter =
                                         letters + 2; /* operands come in order, and we report mistakes */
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
