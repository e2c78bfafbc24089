/* The options as they are typed, for the command and for any binding. */
#include "base/text.h"
#include "handle.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_THREADS = 256 };

static bool set_text(void *field, const char *value)
{
    return *value && (*(const char **)field = value);
}

static bool set_size(void *field, const char *value)
{
    static const struct {
        const char *name;
        double bytes;
    } units[] = { { "", 1 },         { "B", 1 },        { "KB", 1e3 },     { "MB", 1e6 },    { "GB", 1e9 },
                  { "TB", 1e12 },    { "K", 1e3 },      { "M", 1e6 },      { "G", 1e9 },     { "T", 1e12 },
                  { "KiB", 0x1p10 }, { "MiB", 0x1p20 }, { "GiB", 0x1p30 }, { "TiB", 0x1p40 } };
    char *unit;
    double number = text_to_real(value, &unit);
    for (size_t i = 0; i < COUNT_OF(units); i++)
        if (text_equals_caseless(unit + strspn(unit, " "), units[i].name) && number * units[i].bytes >= 1 &&
            number * units[i].bytes < 0x1p63)
            return (*(uint64_t *)field = (uint64_t)(number * units[i].bytes)) > 0;
    return text_equals(value, "none") && (*(uint64_t *)field = CKPTFS_NEVER_SPLIT);
}

static bool set_threads(void *field, const char *value)
{
    char *end;
    long number = strtol(value, &end, 10);
    return !*end && number >= 1 && number <= MOST_THREADS && (*(unsigned *)field = (unsigned)number);
}

static bool set_positive(void *field, const char *value)
{
    char *end;
    double number = text_to_real(value, &end);
    return !*end && number > 0 && isfinite(number) && (*(double *)field = number) > 0;
}

static bool choose(unsigned *field, const char *value, const char *const *choices)
{
    for (unsigned i = 0; choices[i]; i++)
        if (text_equals(value, choices[i])) {
            *field = i;
            return true;
        }
    return false;
}

/* In the order of the header's enums. */
static const char *const dtypes[] = { "auto", "master", "fp32", "bf16", "fp16", NULL };
static const char *const namings[] = { "hub", "trained", NULL };
static const char *const devices[] = { "auto", "cpu", "cuda", NULL };
static const char *const views[] = { "model",       "master",           "optimizer", "resume/plain",
                                     "resume/fsdp", "resume/deepspeed", "adapter",   NULL };

#define FIELD(name) offsetof(struct ckptfs_options, name)

static const struct known_option {
    const char *name;
    size_t field;
    bool (*set)(void *field, const char *value);
    const char *const *choices; /* where there is no `set` */
} known[] = {
    { "dtype", FIELD(dtype), NULL, dtypes },
    { "names", FIELD(names), NULL, namings },
    { "view", FIELD(view), NULL, views },
    { "device", FIELD(device), NULL, devices },
    { "base", FIELD(base), set_text, NULL },
    { "config", FIELD(config), set_text, NULL },
    { "tokenizer", FIELD(tokenizer), set_text, NULL },
    { "adapter-config", FIELD(adapter_config), set_text, NULL },
    { "strip-prefix", FIELD(strip_prefix), set_text, NULL },
    { "tag", FIELD(tag), set_text, NULL },
    { "key", FIELD(key), set_text, NULL },
    { "average", FIELD(average), set_text, NULL },
    { "lora-alpha", FIELD(lora_alpha), set_positive, NULL },
    { "wait", FIELD(wait_seconds), set_positive, NULL },
    { "max-shard-size", FIELD(max_shard_bytes), set_size, NULL },
    { "gpu-memory", FIELD(gpu_memory_bytes), set_size, NULL },
    { "threads", FIELD(threads), set_threads, NULL },
};

static bool apply(struct ckptfs_options *options, const struct known_option *option, const char *value)
{
    void *field = (char *)options + option->field;
    if (option->set)
        return option->set(field, value);
    uint64_t index = 0;
    bool is_device = option->choices == devices;
    if (is_device && text_match(value, "cuda:#", &index) && strlen(value) <= strlen("cuda:9999"))
        value = "cuda";
    if (!choose(field, value, option->choices))
        return false;
    if (is_device)
        options->cuda_index = (unsigned)index;
    return true;
}

static bool set_option(struct ckptfs_options *options, const char *name, const char *value,
                       struct error *error)
{
    for (const struct known_option *option = known; option < known + COUNT_OF(known); option++) {
        if (!text_equals(name, option->name))
            continue;
        if (apply(options, option, value))
            return true;
        char choices[256] = "";
        for (const char *const *choice = option->choices; choice && *choice; choice++)
            text_append_item(choices, sizeof choices, *choice);
        error_set(error, ERROR_USAGE, "%s cannot be '%.300s'", name, value);
        return error_hint(error, "It takes %s.", *choices ? choices : "what ckptfs(1) says");
    }
    return error_set(error, ERROR_USAGE, "%.300s is not an option with one value", name);
}

bool ckptfs_set_option(struct ckptfs_options *options, const char *name, const char *value,
                       struct ckptfs_error *error)
{
    struct error failure = { 0 };
    return set_option(options, name, value, &failure) || handle_publish(&failure, error);
}
