#include "export/source_check.h"

#include "base/parallel.h"
#include "base/text.h"
#include "catalog/prefetch.h"
#include "catalog/sources.h"
#include "check/blame.h"
#include "io/advice.h"

#include <stdio.h>
#include <string.h>

enum { NUMBER_BYTES = 8, RUNS_PER_BATCH = 64 };

/* A zip, or else the one storage of an item of DCP. */
struct archive {
    const struct file *file;
    struct blob *storage;
    bool is_copied; /* whole, as a scheduler's file is */
};

struct lister {
    const struct export_job *job;
    struct checksums *checksums;
    VECTOR(struct work_item) runs;
    pthread_mutex_t lock;
    struct arena arena; /* this and the fields below are under lock */
    struct map seen;    /* from a place to its blob, and from a zip to itself */
    VECTOR(struct archive) archives;
};

struct place_key {
    char text[64];
};

static struct place_key key_of(const struct file *file, const struct zstd_frame *frame, uint64_t offset)
{
    /* Not snprintf, which would take a fifth of the listing's time. */
    uint64_t numbers[] = { (uintptr_t)file, frame ? frame->offset + 1 : 0, offset };
    struct place_key key = { "" };
    char *end = key.text;
    for (size_t i = 0; i < COUNT_OF(numbers); i++, *end++ = ' ')
        for (; numbers[i]; numbers[i] /= 64)
            *end++ = (char)('0' + numbers[i] % 64);
    return key;
}

static bool remember(struct lister *lister, const char *key, const void *value, struct error *error)
{
    return (key = arena_string(&lister->arena, key, strlen(key), error)) &&
           map_put(&lister->seen, &lister->arena, key, value, error);
}

static bool add_archive_of(struct lister *lister, struct blob *blob, struct error *error)
{
    struct archive archive = { .file = blob->file, .storage = blob };
    if (blob->kind == BLOB_ZIP_MEMBER) {
        struct place_key key = key_of(blob->file, NULL, UINT64_MAX);
        if (map_get(&lister->seen, key.text))
            return true;
        archive.storage = NULL;
        if (!remember(lister, key.text, blob->file, error))
            return false;
    } else if (!blob->header_size) {
        archive = (struct archive){ .file = blob->file, .is_copied = true };
    }
    return vector_push(&lister->arena, &lister->archives, archive, error);
}

static bool note_source(void *context, struct blob *blob, uint64_t offset, uint64_t size, struct error *error)
{
    struct lister *lister = context;
    (void)offset;
    (void)size;
    if (blob->kind != BLOB_ZIP_MEMBER && !blob->header_size &&
        !(blob->size == blob->file->size && text_match_any(blob->file->path, checksummed_names)))
        return true;
    struct place_key key = key_of(blob->file, blob->frame, blob->offset);
    pthread_mutex_lock(&lister->lock);
    bool is_known = map_get(&lister->seen, key.text);
    bool is_done =
        is_known || (remember(lister, key.text, blob, error) && add_archive_of(lister, blob, error));
    pthread_mutex_unlock(&lister->lock);
    struct blob_place place;
    return is_done && (is_known || blob_locate(blob, 0, &place, error));
}

static bool walk_batch(void *context, size_t batch, struct error *error)
{
    struct lister *lister = context;
    const struct work_item *first = lister->runs.items + batch * RUNS_PER_BATCH,
                           *end =
                               lister->runs.items + min_u64((batch + 1) * RUNS_PER_BATCH, lister->runs.count);
    struct prefetch prefetch = { .wants_only_headers = true };
    for (const struct work_item *run = first; run < end; run++)
        prefetch_add(&prefetch, run->array, run->first, run->count);
    prefetch_send(&prefetch);

    struct source_walk walk = { note_source, lister, READ_THROUGH_BYTES, error, NULL };
    for (const struct work_item *run = first; run < end; run++) {
        if (*lister->job->is_interrupted)
            return error_set(error, ERROR_SYSTEM, "was interrupted");
        if (!sources_visit(&walk, run->array, run->first, run->count))
            return work_item_blame(run, error);
    }
    return true;
}

static bool list_runs(struct lister *lister, const struct share_entry *entry, struct error *error)
{
    for (uint64_t offset = entry->start; offset < entry->end;) {
        struct file_part part = file_part_at(entry->node, offset, entry->end);
        if (part.item.array->kind != ARRAY_MEMORY &&
            !vector_push(&lister->arena, &lister->runs, part.item, error))
            return false;
        offset += part.size;
    }
    return true;
}

struct zip_choice {
    const struct lister *lister;
    const struct file *file;
};

static bool is_source(const void *context, const struct zip_member *entry, uint32_t *header_size)
{
    const struct zip_choice *choice = context;
    const struct blob *blob =
        map_get(&choice->lister->seen, key_of(choice->file, NULL, entry->header_offset).text);
    *header_size = blob ? blob->header_size : 0;
    return blob || (choice->lister->job->has_step_counts && entry->size <= NUMBER_BYTES);
}

static bool add_storage(struct checksums *checksums, const struct blob *storage, struct error *error)
{
    char name[64];
    snprintf(name, sizeof name, "the %s at byte %" PRIu64, storage->frame ? "compressed item" : "storage",
             storage->frame ? storage->frame->offset : storage->offset);
    struct member member = { .place = { storage->file, storage->frame,
                                        storage->offset + storage->header_size },
                             .size = storage->size,
                             .name = name,
                             .header_size = storage->header_size,
                             .lock = PTHREAD_MUTEX_INITIALIZER };
    if (!storage->frame && !member_read_statement(&member, error))
        return false;
    return (member.is_stated && !member.stated_crc) || checksums_add(checksums, member, error);
}

static bool add_members(void *context, size_t index, struct error *error)
{
    const struct lister *lister = context;
    const struct archive *archive = &lister->archives.items[index];
    struct zip_choice choice = { lister, archive->file };
    bool has_checksums;
    if (archive->storage)
        return add_storage(lister->checksums, archive->storage, error);
    /* A file that is only copied may be a kind of zip that we do not read. */
    return checksums_add_archive(lister->checksums,
                                 (struct blob){ .file = archive->file, .size = archive->file->size },
                                 archive->is_copied ? NULL : is_source, &choice, &has_checksums, error) ||
           (archive->is_copied && error->kind == ERROR_UNSUPPORTED);
}

static bool list_members(struct lister *lister, const struct share *share, struct error *error)
{
    vector_each (entry, &share->entries)
        if (!list_runs(lister, entry, error))
            return false;
    /* Where nothing waits, more threads than processors only fight over the locks. */
    unsigned threads = storage_is_slow() ? IO_THREADS : share->job->engine->settings.threads;
    return parallel_run(divide_up(lister->runs.count, RUNS_PER_BATCH), threads, walk_batch, lister, error) &&
           parallel_run(lister->archives.count, threads, add_members, lister, error);
}

static bool advise_on_damage(struct error *error)
{
    return error->kind == ERROR_CORRUPT && !*error->hint &&
           error_hint(error, "Copy that file again from where it was saved, or use another checkpoint.\n"
                             "`ckptfs verify` lists all the damage.");
}

bool source_check_list(const struct share *share, struct checksums *checksums, struct error *error)
{
    struct lister lister = { .job = share->job, .checksums = checksums, .lock = PTHREAD_MUTEX_INITIALIZER };
    bool is_listed = list_members(&lister, share, error);
    arena_destroy(&lister.arena);
    members_sort(&checksums->members);
    return is_listed || advise_on_damage(error);
}

static bool report_damage(const struct share *share, struct member *member, struct error *error)
{
    CLEANUP(findings_destroy) struct findings findings = { .lock = PTHREAD_MUTEX_INITIALIZER };
    suspect_list suspects = { 0 };
    vector_each (entry, &share->entries)
        vector_each (extent, &entry->node->extents) {
            struct suspect suspect = { { extent->tensor_name ? extent->tensor_name : entry->path, NULL },
                                       extent->array };
            if (!vector_push(&findings.arena, &suspects, suspect, error))
                return false;
        }
    if (!blame_members(&(member_list){ member, 1, 1 }, &suspects, 1, &findings, error))
        return false;
    error_set(error, ERROR_CORRUPT, "%s",
              findings.list.count ? findings.list.items->message : findings.error.message);
    return advise_on_damage(error);
}

bool source_check_seen(const struct share *share, struct checksums *checksums, struct error *error)
{
    struct member *first = NULL;
    checksums_drop_good(checksums);
    vector_each (member, &checksums->members)
        if (member_is_damaged(member) &&
            (!first || strverscmp(member->place.file->path, first->place.file->path) < 0))
            first = member;
    return !first || report_damage(share, first, error);
}

bool source_check_finish(const struct share *share, struct checksums *checksums, struct error *error)
{
    return (checksums_finish(checksums, share->job->engine, NULL, error) || advise_on_damage(error)) &&
           source_check_seen(share, checksums, error);
}
