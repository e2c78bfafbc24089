/* Which files verify checks. */
#include "check/verification.h"

#include "base/parallel.h"
#include "base/text.h"
#include "io/path.h"

static const char *const other_data[] = { "*.safetensors", "*.swp", "*.metadata", "*.distcp", NULL };

struct lister {
    struct verification *verification;
    text_list side_files;
    VECTOR(struct blob) archives;
};

/* No reader opens the scheduler's file or the random states, but training needs them to go on. */
static bool list_side_files(struct lister *lister, const struct folder *folder, struct error *error)
{
    vector_each (entry, &folder->entries)
        if (!entry->is_folder && text_match_any(entry->name, checksummed_names) &&
            !vector_push(&lister->verification->arena, &lister->side_files, entry->path, error))
            return false;
    return true;
}

static bool open_side_file(void *context, size_t index, struct error *error)
{
    struct lister *lister = context;
    const char *path = lister->side_files.items[index];
    const struct file *file = file_open(&lister->verification->model->files, path, error);
    if (!file || !file_check_downloaded(file, error))
        findings_add_error(&lister->verification->findings, error, path, NULL);
    return true;
}

static bool open_side_files(struct lister *lister, struct error *error)
{
    const struct location *location = &lister->verification->model->location;
    if (location->is_file || !location->shards)
        return true;
    vector_each (folder, &location->trail)
        if (!list_side_files(lister, *folder, error))
            return false;
    return parallel_run(lister->side_files.count, IO_THREADS, open_side_file, lister, error);
}

static bool holds_data(const struct model *model, const struct file *file)
{
    const struct location *location = &model->location;
    if (!location->shards)
        return false;
    if (location->is_file && folder_file(location->shards, path_name(file->path)))
        return true;
    const char *base = model->base_folder ? model->base_folder->path : NULL;
    bool is_of_base = base && !text_equals(base, location->shards->path) &&
                      text_equals(folder_file(model->base_folder, path_name(file->path)), file->path);
    return !is_of_base &&
           (text_match_any(file->path, checksummed_names) || text_match_any(file->path, other_data));
}

static bool list_archives(struct lister *lister, struct error *error)
{
    struct verification *verification = lister->verification;
    struct arena *arena = &verification->arena;
    struct map with_items = { 0 };
    if (verification->catalog)
        vector_each (item, &verification->catalog->evidence.items)
            if (!vector_push(arena, &lister->archives, *item, error) ||
                !map_put(&with_items, arena, item->file->path, item, error))
                return false;
    verification->files = with_items.count;
    for (const struct file *file = verification->model->files.files; file; file = file->next) {
        /* Only the metadata says where a data file's items lie. */
        bool needs_items = !verification->catalog && text_ends_with(file->path, ".distcp");
        if (needs_items || map_get(&with_items, file->path) || !holds_data(verification->model, file))
            continue;
        if (text_ends_with(file->path, ".distcp"))
            findings_add(&verification->findings,
                         (struct finding){ SEVERITY_UNCHECKED, "checksum", file->path, NULL, NULL },
                         "%s: its items were not located", file->path);
        else if (!vector_push(arena, &lister->archives, ((struct blob){ .file = file, .size = file->size }),
                              error))
            return false;
        verification->files++;
    }
    return true;
}

static bool add_archive(void *context, size_t index, struct error *error)
{
    struct lister *lister = context;
    struct findings *findings = &lister->verification->findings;
    const char *path = lister->archives.items[index].file->path;
    bool has_checksums;
    if (!checksums_add_archive(&lister->verification->checksums, lister->archives.items[index], NULL, NULL,
                               &has_checksums, error))
        findings_add_error(findings, error, path, NULL);
    else if (!has_checksums)
        findings_add(findings, (struct finding){ SEVERITY_UNCHECKED, "checksum", path, NULL, NULL },
                     "%s: has data without checksums", path);
    return true;
}

bool verification_list_archives(struct verification *verification, struct error *error)
{
    struct lister lister = { .verification = verification };
    if (!open_side_files(&lister, error) || !list_archives(&lister, error) ||
        !parallel_run(lister.archives.count, IO_THREADS, add_archive, &lister, error))
        return false;
    members_sort(&verification->checksums.members);
    return true;
}
