/* Whether one checkpoint of a run is whole, by its trainer's order of writing. */
#include "format/run.h"

#include "base/text.h"
#include "container/json.h"
#include "io/pace.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

bool run_names_checkpoint(const struct folder_entry *entry)
{
    uint64_t step;
    return run_checkpoint_step(entry, &step) || text_ends_with(entry->name, ".ckpt");
}

static bool read_end(const char *path, const struct stat *status, void *out, size_t size)
{
    CLEANUP(descriptor_close) int descriptor = open(path, FILE_OPEN_FLAGS);
    return descriptor >= 0 && status->st_size >= (off_t)size &&
           pread(descriptor, out, size, status->st_size - (off_t)size) == (ssize_t)size;
}

/* The state holds the whole log, so parsing each would take time in the square of a run's length. Trainer
 * indents every brace but the last. */
static bool is_whole_json(const char *path, const struct stat *status)
{
    char end[3];
    if (read_end(path, status, end, sizeof end) && memcmp(end, "\n}\n", sizeof end) == 0)
        return true;
    struct error ignored;
    CLEANUP(file_set_destroy) struct file_set files;
    file_set_init(&files);
    CLEANUP(json_free) cJSON *json = json_load(&files, path, &ignored);
    return json != NULL;
}

static bool is_whole_zip(const char *path, const struct stat *status)
{
    char end_record[22];
    return read_end(path, status, end_record, sizeof end_record) && memcmp(end_record, "PK\5\6", 4) == 0;
}

/* The file that each trainer writes last. */
static const struct mark {
    const char *checkpoint_pattern, *name;
    bool (*is_whole)(const char *path, const struct stat *status); /* NULL if it need only be there */
} marks[] = {
    { "*", "trainer_state.json", is_whole_json }, /* Trainer */
    { "*", "random_states_0.pkl", NULL },         /* accelerate */
    { "*.ckpt", "meta.pt", is_whole_zip },        /* Lightning, sharded */
    { "step*", ".metadata", NULL },               /* torchtitan, and scripts that call DCP */
    { "checkpoint*", ".metadata", NULL },
};

static bool find_mark(struct run_checkpoint *checkpoint)
{
    for (const struct mark *mark = marks; mark < marks + COUNT_OF(marks); mark++) {
        char path[PATH_MAX];
        struct stat status;
        if (!text_match(checkpoint->entry->name, mark->checkpoint_pattern, NULL) ||
            snprintf(path, sizeof path, "%s/%s", checkpoint->entry->path, mark->name) >= PATH_MAX ||
            stat(path, &status) != 0 || !S_ISREG(status.st_mode))
            continue;
        checkpoint->state = !mark->is_whole || mark->is_whole(path, &status) ? RUN_WHOLE : RUN_UNFINISHED;
        checkpoint->marked_at = status.st_mtim;
        checkpoint->stamp = file_stamp(&status) + checkpoint->status.st_ino;
        return true;
    }
    return false;
}

static enum run_state state_by_age(const struct run_checkpoint *checkpoint)
{
    if (!pace_is_recent(checkpoint->status.st_mtim, RUN_SETTLING_SECONDS))
        return RUN_UNPROVEN;
    struct folder_digest files = folder_digest(checkpoint->entry->path);
    return !files.stamp || pace_is_recent(files.changed, RUN_SETTLING_SECONDS) ? RUN_UNFINISHED
                                                                               : RUN_UNPROVEN;
}

static void inspect_unmarked(struct run_checkpoint *checkpoint)
{
    const struct folder_entry *entry = checkpoint->entry;
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct error ignored;
    const struct folder *folder = folder_open(entry->path, &scratch, &ignored);
    bool is_lightning = text_ends_with(entry->name, ".ckpt") && folder_file(folder, "latest");
    bool awaits_mark =
        folder_file(folder, "training_args.bin") || folder_subfolder(folder, "pytorch_model_fsdp_0");
    checkpoint->is_deepspeed = folder && (is_lightning || deepspeed_format.probe(folder));
    if (checkpoint->is_deepspeed)
        checkpoint->state = RUN_UNPROVEN;
    else if (!run_names_checkpoint(entry))
        checkpoint->status = (struct stat){ 0 };
    else if (folder && folder->entries.count && !awaits_mark)
        checkpoint->state = state_by_age(checkpoint);
}

void run_inspect(struct run_checkpoint *checkpoint, int64_t tracked_step)
{
    const struct folder_entry *entry = checkpoint->entry;
    checkpoint->state = RUN_UNFINISHED;
    if (stat(entry->path, &checkpoint->status) != 0) {
        checkpoint->status = (struct stat){ 0 };
        return;
    }
    checkpoint->stamp = file_stamp(&checkpoint->status);
    if (!entry->is_folder)
        checkpoint->state =
            is_whole_zip(entry->path, &checkpoint->status) ? RUN_WHOLE : state_by_age(checkpoint);
    else if (tracked_step != NO_STEP && checkpoint->step != NO_STEP)
        checkpoint->state = checkpoint->step <= tracked_step ? RUN_WHOLE : RUN_UNFINISHED;
    else if (!run_names_checkpoint(entry) || !find_mark(checkpoint))
        inspect_unmarked(checkpoint);
}
