/* All that is printed for people. Text from a checkpoint reaches the terminal only through print_safely. */
#include "cli.h"
#include "items.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

static void print_list_safely(FILE *stream, const char *prefix, const char *format, va_list arguments)
{
    char line[8192];
    vsnprintf(line, sizeof line, format, arguments);
    ckptfs_make_printable(line);
    fprintf(stream, "%s%s\n", prefix, line);
}

__attribute__((format(printf, 2, 3))) static void print_safely(FILE *stream, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print_list_safely(stream, "", format, arguments);
    va_end(arguments);
}

int report(enum ckptfs_status status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print_list_safely(stderr, "ckptfs: ", format, arguments);
    va_end(arguments);
    return (int)status;
}

int report_error(const struct ckptfs_error *error)
{
    report(error->status, "%s", error->message);
    for (const char *line = error->hint; *line; line += *line == '\n') {
        int size = (int)strcspn(line, "\n");
        print_safely(stderr, "  %.*s", size, line);
        line += size;
    }
    return (int)error->status;
}

static const char *text(const cJSON *object, const char *key, const char *otherwise)
{
    const char *value = text_of(object, key);
    return value ? value : otherwise;
}

static double number(const cJSON *object, const char *key)
{
    return cJSON_IsNumber(item_of(object, key)) ? item_of(object, key)->valuedouble : 0;
}

struct phrase {
    char text[256];
};

static struct phrase scaled(double amount, const char *const *units)
{
    struct phrase phrase;
    size_t unit = 0;
    for (; amount >= 999.5 && units[unit + 1]; unit++)
        amount /= 1000;
    snprintf(phrase.text, sizeof phrase.text, "%.*f%s", unit && amount < 99.95 ? 1 : 0, amount, units[unit]);
    return phrase;
}

static struct phrase bytes(double amount)
{
    return scaled(amount, (const char *const[]){ " B", " kB", " MB", " GB", " TB", NULL });
}

static struct phrase parameters(const cJSON *object)
{
    return scaled(number(object, "parameters"), (const char *const[]){ "", "k", "M", "B", "T", NULL });
}

static struct phrase origin(const cJSON *info)
{
    struct phrase phrase;
    double ranks = number(info, "ranks");
    int used = snprintf(phrase.text, sizeof phrase.text, "%.100s, %.0f rank%s", text(info, "format", ""),
                        ranks, ranks == 1 ? "" : "s");
    if (cJSON_IsNumber(item_of(info, "step")))
        snprintf(phrase.text + used, sizeof phrase.text - (size_t)used, ", step %.0f", number(info, "step"));
    return phrase;
}

void report_checkpoint(const struct ckptfs *checkpoint, const char *target)
{
    struct ckptfs_error error;
    char *json = ckptfs_describe(checkpoint, false, &error);
    cJSON *info = cJSON_Parse(json);
    const cJSON *note;
    const char *run = text(info, "run", NULL), *config = text(info, "config", NULL);
    if (run && item_of(info, "checkpoint"))
        report(CKPTFS_OK, "%s is a run; using its latest checkpoint, %s", run, text(info, "checkpoint", ""));
    if (target && item_of(info, "checkpoint"))
        report(CKPTFS_OK, "%s: %s, %s, %s; %s%s", target, origin(info).text, text(info, "dtype", "no floats"),
               bytes(number(info, "bytes")).text, config ? "config from " : "no config",
               config ? config : "");
    else if (target && run)
        report(CKPTFS_OK, "%s: a folder for each checkpoint of the run %s", target, run);
    if (number(info, "tensors_from_base") > 0)
        report(CKPTFS_OK, "%.0f tensors come from the base model in %s", number(info, "tensors_from_base"),
               text(info, "base", ""));
    cJSON_ArrayForEach (note, item_of(info, "notes"))
        report(CKPTFS_OK, "%s", note->valuestring);
    cJSON_Delete(info);
    free(json);
}

static void print_groups(const cJSON *groups)
{
    static const char *const shown[] = { "lr", "weight_decay" };
    const cJSON *group;
    int index = 0;
    cJSON_ArrayForEach (group, groups) {
        printf("group %-6d%.0f tensors, %s parameters", index++, number(group, "tensor_count"),
               parameters(group).text);
        for (size_t i = 0; i < sizeof shown / sizeof *shown; i++)
            if (cJSON_IsNumber(item_of(item_of(group, "settings"), shown[i])))
                printf(", %s %g", shown[i], number(item_of(group, "settings"), shown[i]));
        putchar('\n');
    }
}

static void print_tensors(const cJSON *tensors)
{
    const cJSON *tensor;
    cJSON_ArrayForEach (tensor, tensors) {
        char *shape = cJSON_Print(item_of(tensor, "shape"));
        print_safely(stdout, "%-6s %-18s %s%s%s%s", text(tensor, "dtype", ""), shape ? shape : "",
                     text(tensor, "name", ""), item_of(tensor, "tied_to") ? " = " : "",
                     text(tensor, "tied_to", ""), item_of(tensor, "from_base") ? " (from the base)" : "");
        cJSON_free(shape);
    }
}

static struct phrase optional_number(const cJSON *object, const char *key, int digits)
{
    struct phrase phrase = { "-" };
    if (cJSON_IsNumber(item_of(object, key)))
        snprintf(phrase.text, sizeof phrase.text, "%.*g", digits, number(object, key));
    return phrase;
}

static void print_run(const cJSON *info)
{
    const cJSON *item;
    int width = (int)strlen("name");
    print_safely(stdout, "run         %s%s", text(info, "run", ""),
                 item_of(info, "checkpoint") ? " (its latest checkpoint is described)" : "");
    cJSON_ArrayForEach (item, item_of(info, "checkpoints")) {
        int size = (int)strlen(text(item, "name", ""));
        width = size > width ? size : width;
    }
    print_safely(stdout, "  %-*s %9s %13s %9s  state", width, "name", "step", text(info, "metric", "metric"),
                 "size");
    cJSON_ArrayForEach (item, item_of(info, "checkpoints"))
        print_safely(stdout, "  %-*s %9s %13s %9s  %s%s%s%s%s", width, text(item, "name", ""),
                     optional_number(item, "step", 15).text, optional_number(item, "metric", 5).text,
                     bytes(number(item, "bytes")).text, text(item, "state", ""),
                     cJSON_IsTrue(item_of(item, "is_latest")) ? ", latest" : "",
                     cJSON_IsTrue(item_of(item, "is_best")) ? ", best" : "",
                     item_of(item, "reason") ? ": " : "", text(item, "reason", ""));
}

static void print_checkpoint(const cJSON *info, const char *device)
{
    const cJSON *item;
    print_safely(stdout, "checkpoint  %s", text(info, "shards", ""));
    print_safely(stdout, "format      %s", origin(info).text);
    printf("model       %.0f tensors, %s parameters, %s, %s\nsaved as   ", number(info, "tensor_count"),
           parameters(info).text, text(info, "dtype", "no floats"), bytes(number(info, "bytes")).text);
    cJSON_ArrayForEach (item, item_of(info, "saved_dtypes"))
        printf(" %.0f in %s%s", item->valuedouble, item->string, item->next ? "," : "");
    putchar('\n');
    print_safely(stdout, "device      %s", device);
    print_safely(stdout, "config      %s", text(info, "config", "none"));
    print_safely(stdout, "tokenizer   %s", text(info, "tokenizer", "none"));
    if (text(info, "base", NULL))
        print_safely(stdout, "base        %s (%.0f tensors come from it)", text(info, "base", ""),
                     number(info, "tensors_from_base"));
    print_groups(item_of(info, "param_groups"));
    cJSON_ArrayForEach (item, item_of(info, "files"))
        print_safely(stdout, "file        %s, %s", item->string, bytes(item->valuedouble).text);
    cJSON_ArrayForEach (item, item_of(info, "views"))
        print_safely(stdout, "view        %s%s%s", item->string,
                     item_of(item, "reason") ? " is absent: " : "", text(item, "reason", ""));
    cJSON_ArrayForEach (item, item_of(info, "notes"))
        print_safely(stdout, "note        %s", item->valuestring);
    print_tensors(item_of(info, "tensors"));
}

void print_description(const char *json, const char *device)
{
    cJSON *info = cJSON_Parse(json);
    if (text(info, "run", NULL))
        print_run(info);
    if (item_of(info, "checkpoint"))
        print_checkpoint(info, device);
    cJSON_Delete(info);
}
