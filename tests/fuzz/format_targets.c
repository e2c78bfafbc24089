/* One target for each reader: edits the cases that it reads, opens them as a user would, and reads what is
 * served. */
#include "ckptfs.h"
#include "plan.h"

#include "base/text.h"
#include "format/locate.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { WINDOW_BYTES = 128 << 10, MOST_ENTRIES = 24, MOST_SWEPT_BYTES = 16 << 20 };
enum { DTYPE, NAMES, VIEW, OTHER_VIEWS, COMMAND, BASE, SHARDS, CHOICE };

static VECTOR(struct specimen *) specimens;
static struct map specimens_by_name;

static const struct format *format_of(const char *case_name)
{
    CLEANUP(file_set_destroy) struct file_set files;
    file_set_init(&files);
    struct locate_request request = { .source = harness_path(harness_path(CASES, case_name), "checkpoint") };
    struct location location = { 0 };
    return locate(&request, &location, &files, &lasting, &harness_error) ? location.format : NULL;
}

static void start(const struct target *target)
{
    text_list names = specimen_names();
    vector_each (name, &names) {
        if (format_of(*name) != target->format)
            continue;
        struct specimen *specimen = specimen_load(*name);
        struct plan plan = { 0 };
        REQUIRE(vector_push(&lasting, &specimens, specimen, &harness_error) &&
                map_put(&specimens_by_name, &lasting, *name, specimen, &harness_error));
        snprintf(plan.case_name, sizeof plan.case_name, "%s", *name);
        harness_add_seed((struct cursor){ (const uint8_t *)&plan, plan_size(0) });
        plan.options[OTHER_VIEWS] = plan.options[COMMAND] = 1;
        harness_add_seed((struct cursor){ (const uint8_t *)&plan, plan_size(0) });
    }
    REQUIRE(specimens.count);
}

static void check_message(const struct ckptfs_error *error)
{
    REQUIRE(error->status != CKPTFS_OK && *error->message);
    snprintf(harness_error.message, sizeof harness_error.message, "%s", error->message);
    REQUIRE(!text_ends_with(error->message, ": ")); /* a prefix, and no cause */
}

/* Reads both ends of a file. A part of each, read again by itself, must give the same bytes. */
static void read_file(const struct ckptfs_node *file, uint64_t file_size)
{
    static uint8_t bytes[WINDOW_BYTES], again[WINDOW_BYTES];
    struct ckptfs_error error = { 0 };
    struct ckptfs_reader *reader = ckptfs_reader_open(file, &error);
    REQUIRE(reader);
    for (uint64_t offset = 0; offset < file_size;
         offset = max_u64(offset + WINDOW_BYTES, file_size - WINDOW_BYTES)) {
        size_t size = min_u64(WINDOW_BYTES, file_size - offset), start = size * 2 / 3 | 1, rest = size / 16;
        if (!ckptfs_read(reader, offset, &size, bytes, &error)) {
            check_message(&error);
            break;
        }
        REQUIRE(ckptfs_read(reader, offset + start, &rest, again, &error) &&
                memcmp(bytes + start, again, rest) == 0);
        if (file_size <= WINDOW_BYTES)
            break;
    }
    ckptfs_reader_close(reader);
}

struct listing {
    size_t count;
    char names[MOST_ENTRIES][NAME_MAX + 1];
};

static void note_entry(void *context, const char *name, const struct stat *status)
{
    struct listing *listing = context;
    REQUIRE(status->st_size >= 0 && *name && !strchr(name, '/') && !text_equals(name, ".."));
    if (listing->count < MOST_ENTRIES)
        snprintf(listing->names[listing->count++], sizeof *listing->names, "%s", name);
}

static void read_tree(const struct ckptfs_node *node)
{
    struct ckptfs_error error = { 0 };
    struct listing listing = { 1, { ".ckptfs" } };
    struct stat status;
    ckptfs_stat(node, &status);
    if (S_ISREG(status.st_mode))
        read_file(node, (uint64_t)status.st_size);
    if (!S_ISDIR(status.st_mode) || !ckptfs_enter(node, &error))
        return;
    ckptfs_list(node, note_entry, &listing);
    for (size_t i = 0; i < listing.count; i++) {
        const struct ckptfs_node *child = ckptfs_lookup(node, listing.names[i]);
        if (child)
            read_tree(child);
    }
}

/* Zero gives each default, and what is slow or mostly refused is rare. */
static struct ckptfs_options options_of(const uint8_t *choices, const char *base)
{
    unsigned view = choices[VIEW] % 12;
    return (struct ckptfs_options){
        .dtype = choices[DTYPE] % (CKPTFS_DTYPE_FP16 + 1),
        .names = choices[NAMES] % 2,
        .view = view <= CKPTFS_VIEW_ADAPTER ? view : CKPTFS_VIEW_MODEL,
        .hides_other_views = choices[OTHER_VIEWS] % 4 != 1,
        .is_served_lazily = choices[COMMAND] % 2,
        .base = choices[BASE] % 4 != 1 && access(base, F_OK) == 0 ? base : NULL,
        .max_shard_bytes = choices[SHARDS] % 4 == 1 ? 4096 : 0,
        .key = choices[CHOICE] % 16 == 1 ? "critic" : NULL,
        .lora_alpha = choices[CHOICE] % 16 == 2 ? 8 : 0,
        .threads = 1,
        .device = CKPTFS_DEVICE_CPU,
    };
}

static void take_report(char *report, const struct ckptfs_error *error)
{
    if (report)
        REQUIRE(text_is_utf8(report, strlen(report)));
    else
        check_message(error);
    free(report);
}

static void add_size(void *sum, const char *name, const struct stat *status)
{
    (void)name;
    *(uint64_t *)sum += (uint64_t)status->st_size;
}

/* A few bytes may rightly stand for gigabytes, and reading those all takes its time. */
static bool is_large(const char *source, struct ckptfs_options options)
{
    struct ckptfs_error error;
    uint64_t bytes = 0;
    options.dtype = CKPTFS_DTYPE_MASTER;
    options.names = CKPTFS_NAMES_TRAINED;
    options.view = CKPTFS_VIEW_MODEL;
    struct ckptfs *checkpoint = ckptfs_open(source, &options, &error);
    if (checkpoint && ckptfs_enter(ckptfs_root(checkpoint), &error))
        ckptfs_list(ckptfs_root(checkpoint), add_size, &bytes);
    ckptfs_close(checkpoint);
    return bytes > MOST_SWEPT_BYTES;
}

static void run(struct cursor input)
{
    struct plan plan;
    size_t count = plan_read(&plan, input);
    struct specimen *specimen = map_get(&specimens_by_name, plan.case_name);
    if (!specimen)
        return;
    plan_apply(plan.edits, count, specimen);

    char source[PATH_MAX], base[PATH_MAX];
    snprintf(source, sizeof source, "%s/%s/checkpoint", scratch_folder, specimen->name);
    snprintf(base, sizeof base, "%s/%s/base", scratch_folder, specimen->name);
    struct ckptfs_options options = options_of(plan.options, base);
    struct ckptfs_error error = { 0 };
    bool verifies = plan.options[COMMAND] % 8 == 2;
    if ((verifies || (options.is_served_lazily && options.dtype == CKPTFS_DTYPE_FP16)) &&
        is_large(source, options))
        return;
    if (verifies) {
        take_report(ckptfs_verify(source, &options, &error), &error);
        return;
    }
    struct ckptfs *checkpoint = ckptfs_open(source, &options, &error);
    if (!checkpoint) {
        check_message(&error);
        return;
    }
    read_tree(ckptfs_root(checkpoint));
    if (plan.options[COMMAND] % 8 == 4)
        take_report(ckptfs_describe(checkpoint, true, &error), &error);
    ckptfs_close(checkpoint);
}

static size_t mutate(uint8_t *input, size_t size, size_t most, unsigned seed)
{
    struct plan plan;
    size_t count = plan_read(&plan, (struct cursor){ input, size });
    struct specimen *specimen = map_get(&specimens_by_name, plan.case_name);
    srandom(seed);
    struct specimen *other = specimens.items[(size_t)random() % specimens.count];
    if (!specimen)
        snprintf(plan.case_name, sizeof plan.case_name, "%s", (specimen = other)->name);
    size = min_u64(plan_size(plan_mutate(&plan, count, specimen, other)), most);
    memcpy(input, &plan, size);
    return size;
}

#define TARGET(name)                                                                                         \
    {                                                                                                        \
#name, start, run, mutate, &name##_format                                                            \
    }

const struct target format_targets[] = {
    TARGET(deepspeed),
    TARGET(megatron_dist),
    TARGET(megatron_ranks),
    TARGET(dcp),
    TARGET(meta),
    TARGET(rank_files),
    TARGET(fsdp_full),
    TARGET(hub),
    TARGET(dcp_hub_writer),
    TARGET(single_file),
    { 0 },
};
