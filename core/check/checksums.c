#include "check/checksums.h"

#include "check/crc.h"
#include "container/zip.h"

#include <stdlib.h>

enum {
    SMALL_MEMBER_BYTES = 4096, /* checked at once, since DCP has several for every piece */
    READ_BYTES = 256 << 10,
    GAP_BYTES = 8 << 20,
    MAX_RUNS = 4096, /* of a member; scattered reads beyond that are repeated at the end */
};

void checksums_destroy(struct checksums *checksums)
{
    vector_each (member, &checksums->members)
        free(member->runs.items);
    arena_destroy(&checksums->arena);
}

static bool read_run(const struct member *member, struct crc_run *run, struct error *error)
{
    _Alignas(64) char buffer[READ_BYTES];
    struct blob_place place = member->place;
    for (uint64_t at = run->start, size; at < run->end; at += size) {
        size = min_u64(sizeof buffer, run->end - at);
        place.offset = member->place.offset + at;
        if (!blob_place_read(&place, size, buffer, error))
            return false;
        run->crc = crc_update(run->crc, buffer, size);
    }
    return true;
}

static bool keep_member(struct checksums *checksums, struct member member, bool is_good, struct error *error)
{
    pthread_mutex_lock(&checksums->lock);
    checksums->count++;
    checksums->bytes += member.size;
    checksums->pending_bytes += is_good ? 0 : member.size;
    bool is_kept = is_good || ((member.name = arena_format(&checksums->arena, error, "%s", member.name)) &&
                               vector_push(&checksums->arena, &checksums->members, member, error));
    pthread_mutex_unlock(&checksums->lock);
    return is_kept;
}

static bool add_member(struct checksums *checksums, const struct blob *archive,
                       const struct zip_member *entry, struct error *error)
{
    uint32_t header_size;
    if (!zip_header_size(archive, entry->header_offset, &header_size, error))
        return false;
    struct member member = {
        .place = { archive->file, archive->frame, archive->offset + entry->header_offset + header_size },
        .size = entry->size,
        .stated_crc = entry->crc,
        .name = entry->name,
        .lock = PTHREAD_MUTEX_INITIALIZER,
    };
    /* Reaching a compressed member's successor decodes it anyway. */
    bool is_read_now = archive->frame || member.size <= SMALL_MEMBER_BYTES;
    struct crc_run whole = { .end = member.size };
    return (!is_read_now || read_run(&member, &whole, error)) &&
           keep_member(checksums, member, is_read_now && whole.crc == member.stated_crc, error);
}

/* A frame does not state how much it holds. */
static bool measure_frame(struct blob *archive, struct error *error)
{
    char discarded[READ_BYTES];
    size_t size = sizeof discarded;
    for (archive->size = 0; size == sizeof discarded; archive->size += size)
        if (!zstd_read(archive->frame, archive->size, &size, discarded, error))
            return false;
    return true;
}

static bool add_members(struct checksums *checksums, struct blob *archive, bool *has_checksums,
                        struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    zip_member_list entries = { 0 };
    uint8_t start[4] = { 0 };
    uint64_t total = 0;
    if (archive->frame ? !measure_frame(archive, error)
                       : !blob_read(archive, 0, min_u64(sizeof start, archive->size), start, error))
        return false;
    if ((archive->frame || zip_has_signature(start)) && !zip_list(archive, &entries, &scratch, error))
        return false;
    vector_each (entry, &entries) {
        *has_checksums |= entry->crc != 0;
        if ((total += entry->size) > archive->size)
            return error_set(error, ERROR_CORRUPT, "%s: is a damaged zip: its members overlap",
                             archive->file->path);
    }
    vector_each (entry, &entries)
        if (*has_checksums && entry->size && !add_member(checksums, archive, entry, error))
            return false;
    return true;
}

void checksums_add_archive(struct checksums *checksums, struct blob archive)
{
    const char *path = archive.file->path;
    struct error error = { 0 };
    bool has_checksums = false;
    if (!add_members(checksums, &archive, &has_checksums, &error))
        findings_add_error(checksums->findings, &error, path, NULL);
    else if (!has_checksums)
        findings_add(checksums->findings,
                     (struct finding){ SEVERITY_UNCHECKED, "checksum", path, NULL, NULL },
                     "%s: has data without checksums", path);
}

static int compare_numbers(uint64_t a, uint64_t b)
{
    return (a > b) - (a < b);
}

/* A place equals the member that holds it. */
static int compare_place(const void *key, const void *element)
{
    const struct blob_place *place = key;
    const struct member *member = element;
    const struct zstd_frame *frame = member->place.frame;
    int order = compare_numbers((uintptr_t)place->file, (uintptr_t)member->place.file);
    if (!order)
        order = compare_numbers(place->frame ? place->frame->offset + 1 : 0, frame ? frame->offset + 1 : 0);
    if (order || place->offset - member->place.offset < member->size)
        return order;
    return compare_numbers(place->offset, member->place.offset);
}

static int compare_members(const void *a, const void *b)
{
    const struct member *first = a, *second = b;
    return compare_place(&first->place, &(struct member){ .place = second->place });
}

void checksums_index(struct checksums *checksums)
{
    if (checksums->members.count)
        qsort(checksums->members.items, checksums->members.count, sizeof(struct member), compare_members);
}

struct member *checksums_find(const struct checksums *checksums, const struct blob_place *place)
{
    if (!checksums->members.count)
        return NULL;
    return bsearch(place, checksums->members.items, checksums->members.count, sizeof(struct member),
                   compare_place);
}

void checksums_see(void *context, const struct blob_place *place, const void *bytes, size_t size)
{
    struct member *member = size ? checksums_find(context, place) : NULL;
    uint64_t start = member ? place->offset - member->place.offset : 0;
    if (!member || size > member->size - start)
        return;
    struct crc_run run = { start, start + size, crc_update(0, bytes, size) };
    pthread_mutex_lock(&member->lock);
    crc_runs_add(&member->runs, run, MAX_RUNS);
    pthread_mutex_unlock(&member->lock);
}

struct gap {
    struct member *member;
    struct crc_run run;
    bool is_read;
};

struct gaps {
    struct checksums *checksums;
    struct progress *progress;
    VECTOR(struct gap) list;
};

static bool list_gaps(struct gaps *gaps, struct member *member, struct error *error)
{
    for (size_t i = 0; i <= member->runs.count; i++) {
        uint64_t end = i < member->runs.count ? member->runs.items[i].start : member->size;
        for (uint64_t start = i ? member->runs.items[i - 1].end : 0; start < end; start += GAP_BYTES) {
            struct gap gap = { member, { start, min_u64(start + GAP_BYTES, end), 0 }, false };
            if (!vector_push(&gaps->checksums->arena, &gaps->list, gap, error))
                return false;
        }
    }
    return true;
}

static bool read_gap(void *context, uint64_t index, struct sweep_worker *worker, struct error *error)
{
    struct gaps *gaps = context;
    struct gap *gap = &gaps->list.items[index];
    (void)worker;
    if (!(gap->is_read = read_run(gap->member, &gap->run, error)))
        findings_add_error(gaps->checksums->findings, error, gap->member->place.file->path, NULL);
    progress_advance(gaps->progress, gap->run.end - gap->run.start);
    return true;
}

/* In order, so that only a member's first gap can touch no run. */
static void close_gaps(const struct gaps *gaps)
{
    vector_each (gap, &gaps->list)
        if (gap->is_read)
            crc_runs_add(&gap->member->runs, gap->run, SIZE_MAX);
}

static void keep_mismatches(struct checksums *checksums)
{
    size_t kept = 0;
    vector_each (member, &checksums->members) {
        const struct crc_run *run = member->runs.items;
        const char *path = member->place.file->path;
        bool is_whole = member->runs.count == 1 && run->start == 0 && run->end == member->size;
        if (!is_whole)
            findings_add(checksums->findings, (struct finding){ .kind = "unreadable", .file = path },
                         "%s: %s could not be read to its end", path, member->name);
        if (is_whole && run->crc != member->stated_crc)
            checksums->members.items[kept++] = *member;
        else
            free(member->runs.items);
    }
    checksums->members.count = kept;
}

bool checksums_finish(struct checksums *checksums, const struct engine *engine, struct progress *progress,
                      struct error *error)
{
    struct gaps gaps = { .checksums = checksums, .progress = progress };
    vector_each (member, &checksums->members)
        if (!list_gaps(&gaps, member, error))
            return false;
    if (!engine_share(engine, gaps.list.count, read_gap, &gaps, error))
        return false;
    close_gaps(&gaps);
    keep_mismatches(checksums);
    return true;
}
