#include "export/receipt.h"

#include "base/text.h"
#include "export/staging.h"
#include "io/listing.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A receipt is a count of these, each followed by its runs, in the byte order that every task shares. */
struct record {
    uint64_t file;                     /* among the job's */
    uint64_t frame_offset, frame_size; /* the size is 0 without a frame */
    uint64_t offset, size, header_size, is_stated, stated_crc, runs;
    char name[128];
};

struct run_record {
    uint64_t start, end, crc;
};

struct receipt_name {
    char text[48];
};

static struct receipt_name name_of(unsigned rank, const char *ending)
{
    struct receipt_name name;
    snprintf(name.text, sizeof name.text, "finished-%u%s", rank, ending);
    return name;
}

static FILE *stream_open(int folder, const char *name, int flags)
{
    int descriptor = openat(folder, name, flags | O_NOFOLLOW | O_CLOEXEC, S_IRUSR | S_IWUSR);
    FILE *stream = descriptor < 0 ? NULL : fdopen(descriptor, flags == O_RDONLY ? "r" : "w");
    if (descriptor >= 0 && !stream)
        close(descriptor);
    return stream;
}

static void stream_close(FILE *const *stream)
{
    if (*stream)
        fclose(*stream);
}

static bool write_member(const struct export_job *job, const struct member *member, FILE *stream)
{
    const struct zstd_frame *frame = member->place.frame;
    const struct file **file =
        bsearch(&member->place.file, job->files.items, job->files.count, sizeof *file, export_compare_files);
    struct record record = { .file = (uint64_t)(file - job->files.items),
                             .frame_offset = frame ? frame->offset : 0,
                             .frame_size = frame ? frame->size : 0,
                             .offset = member->place.offset,
                             .size = member->size,
                             .header_size = member->header_size,
                             .is_stated = member->is_stated,
                             .stated_crc = member->stated_crc,
                             .runs = member->runs.count };
    snprintf(record.name, sizeof record.name, "%s", member->name);
    bool is_written = fwrite(&record, sizeof record, 1, stream);
    vector_each (run, &member->runs)
        is_written = is_written && fwrite(&(struct run_record){ run->start, run->end, run->crc },
                                          sizeof(struct run_record), 1, stream);
    return is_written;
}

bool receipt_write(const struct share *share, int folder, unsigned rank, const member_list *members,
                   struct error *error)
{
    struct receipt_name draft = name_of(rank, ".draft");
    CLEANUP(stream_close) FILE *stream = stream_open(folder, draft.text, O_WRONLY | O_CREAT | O_TRUNC);
    bool is_written = stream && fwrite(&(uint64_t){ members->count }, sizeof(uint64_t), 1, stream);
    vector_each (member, members)
        is_written = is_written && write_member(share->job, member, stream);
    return (is_written && fflush(stream) == 0 && fsync(fileno(stream)) == 0 &&
            renameat(folder, draft.text, folder, name_of(rank, "").text) == 0) ||
           staging_failed(share->target, NULL, error);
}

bool receipt_exists(int folder, unsigned rank)
{
    return faccessat(folder, name_of(rank, "").text, F_OK, 0) == 0;
}

/* On NFS, a listing that is opened after our own change to the folder is current, where a look-up of a name
 * that was absent before need not be. So of two tasks that finish at once, one sees both receipts. */
bool receipts_list(const struct share *share, int holder, const char *name, bool *has_finished,
                   unsigned tasks, struct error *error)
{
    CLEANUP(listing_close) DIR *listing = listing_open(holder, name);
    uint64_t rank;
    for (const char *entry; listing && (entry = listing_next(listing));)
        if (text_match(entry, "finished-#", &rank) && rank < tasks)
            has_finished[rank] = true;
    return !errno || errno == ENOENT || errno == ESTALE ||
           error_errno(error, "%s: cannot list the finished shares", share->target);
}

struct joiner {
    const struct share *share;
    struct checksums *checksums;
    struct map indexes; /* from a place to its index among the members */
    struct error *error;
};

static bool take(const struct joiner *joiner, FILE *stream, void *out, size_t size)
{
    if (stream && fread(out, size, 1, stream))
        return true;
    const char *target = joiner->share->target;
    return stream && feof(stream)
               ? error_set(joiner->error, ERROR_SYSTEM, "%s: a task's receipt is cut short", target)
               : error_errno(joiner->error, "%s: cannot read a task's receipt", target);
}

static bool add_member(struct joiner *joiner, const struct record *record)
{
    const struct export_job *job = joiner->share->job;
    if (record->file >= job->files.count || record->name[sizeof record->name - 1] || !record->size)
        return error_set(joiner->error, ERROR_SYSTEM, "%s: a task's receipt is damaged",
                         joiner->share->target);
    struct zstd_frame frame = { job->files.items[record->file], record->frame_offset, record->frame_size };
    struct member member = { .place = { frame.file, NULL, record->offset },
                             .size = record->size,
                             .name = record->name,
                             .header_size = (uint32_t)record->header_size,
                             .lock = PTHREAD_MUTEX_INITIALIZER };
    return (!frame.size || (member.place.frame = arena_copy(&joiner->checksums->arena, &frame, sizeof frame,
                                                            joiner->error))) &&
           checksums_add(joiner->checksums, member, joiner->error);
}

static struct member *find_member(struct joiner *joiner, const struct record *record)
{
    struct checksums *checksums = joiner->checksums;
    char place[64];
    snprintf(place, sizeof place, "%" PRIx64 " %" PRIx64 " %" PRIx64, record->file, record->frame_offset,
             record->offset);
    const size_t *index = map_get(&joiner->indexes, place);
    if (!index) {
        const char *key = arena_string(&checksums->arena, place, strlen(place), joiner->error);
        index = arena_copy(&checksums->arena, &checksums->members.count, sizeof *index, joiner->error);
        if (!key || !index || !add_member(joiner, record) ||
            !map_put(&joiner->indexes, &checksums->arena, key, index, joiner->error))
            return NULL;
    }
    return &checksums->members.items[*index];
}

static bool join_member(struct joiner *joiner, FILE *stream)
{
    struct record record;
    struct member *member =
        take(joiner, stream, &record, sizeof record) ? find_member(joiner, &record) : NULL;
    if (!member)
        return false;
    if (record.is_stated) {
        member->is_stated = true;
        member->stated_crc = (uint32_t)record.stated_crc;
    }
    for (uint64_t i = 0; i < record.runs; i++) {
        struct run_record run;
        if (!take(joiner, stream, &run, sizeof run))
            return false;
        if (run.start < run.end && run.end <= member->size)
            crc_runs_add(&member->runs, (struct crc_run){ run.start, run.end, (uint32_t)run.crc },
                         MEMBER_MOST_RUNS);
    }
    return true;
}

bool receipts_join(const struct share *share, int folder, unsigned tasks, struct checksums *checksums,
                   struct error *error)
{
    struct joiner joiner = { .share = share, .checksums = checksums, .error = error };
    for (unsigned rank = 0; rank < tasks; rank++) {
        CLEANUP(stream_close) FILE *stream = stream_open(folder, name_of(rank, "").text, O_RDONLY);
        uint64_t count;
        if (!take(&joiner, stream, &count, sizeof count))
            return false;
        while (count--)
            if (!join_member(&joiner, stream))
                return false;
    }
    return true;
}
