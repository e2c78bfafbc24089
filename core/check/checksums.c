#include "check/checksums.h"

#include <stdlib.h>

enum {
    SMALL_MEMBER_BYTES = 4096, /* checked at once, since DCP has several for every piece */
    READ_BYTES = 256 << 10,
    GAP_BYTES = 8 << 20,
};

const char *const checksummed_names[] = { "*.pt", "*.pth", "*.bin", "*.ckpt", "*.pth.tar", NULL };

void checksums_destroy(struct checksums *checksums)
{
    vector_each (member, &checksums->members)
        free(member->runs.items);
    arena_destroy(&checksums->arena);
}

bool checksums_add(struct checksums *checksums, struct member member, struct error *error)
{
    bool is_good = member_is_good(&member);
    pthread_mutex_lock(&checksums->lock);
    checksums->count++;
    checksums->bytes += member.size;
    checksums->pending_bytes += is_good ? 0 : member.size;
    bool is_kept = !is_good && (member.name = arena_format(&checksums->arena, error, "%s", member.name)) &&
                   vector_push(&checksums->arena, &checksums->members, member, error);
    pthread_mutex_unlock(&checksums->lock);
    if (!is_kept)
        free(member.runs.items);
    return is_good || is_kept;
}

static bool add_entry(struct checksums *checksums, const struct blob *archive, const struct zip_member *entry,
                      uint32_t header_size, struct error *error)
{
    /* Reaching a compressed member's successor decodes it anyway. */
    bool is_read_now = !header_size && (archive->frame || entry->size <= SMALL_MEMBER_BYTES);
    if (!header_size && !zip_header_size(archive, entry->header_offset, &header_size, error))
        return false;
    struct member member = {
        .place = { archive->file, archive->frame, archive->offset + entry->header_offset + header_size },
        .size = entry->size,
        .name = entry->name,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .is_stated = true,
        .stated_crc = entry->crc,
    };
    if (!is_read_now || member_read(&member, 0, member.size, error))
        return checksums_add(checksums, member, error);
    free(member.runs.items);
    return false;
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

bool checksums_add_archive(struct checksums *checksums, struct blob archive, member_filter *is_wanted,
                           const void *context, bool *has_checksums, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    zip_member_list entries = { 0 };
    uint8_t start[4] = { 0 };
    uint64_t total = 0;
    *has_checksums = false;
    if (archive.frame ? !measure_frame(&archive, error)
                      : !blob_read(&archive, 0, min_u64(sizeof start, archive.size), start, error))
        return false;
    if ((archive.frame || zip_has_signature(start)) && !zip_list(&archive, &entries, &scratch, error))
        return false;
    vector_each (entry, &entries) {
        *has_checksums |= entry->crc != 0;
        if ((total += entry->size) > archive.size)
            return error_set(error, ERROR_CORRUPT, "%s: is a damaged zip: its members overlap",
                             archive.file->path);
    }
    vector_each (entry, &entries) {
        uint32_t header_size = 0;
        if (*has_checksums && entry->size && (!is_wanted || is_wanted(context, entry, &header_size)) &&
            !add_entry(checksums, &archive, entry, header_size, error))
            return false;
    }
    return true;
}

void checksums_see(void *context, const struct blob_place *place, const void *bytes, size_t size)
{
    const struct checksums *checksums = context;
    struct member *member = members_find(&checksums->members, place);
    uint64_t start = member ? place->offset - member->place.offset : 0;
    if (member && size <= member->size - start)
        member_see(member, start, bytes, size);
}

static void keep_members(struct checksums *checksums, bool keeps_undecided)
{
    size_t kept = 0;
    vector_each (member, &checksums->members) {
        if (keeps_undecided ? !member_is_good(member) : member_is_damaged(member))
            checksums->members.items[kept++] = *member;
        else
            free(member->runs.items);
    }
    checksums->members.count = kept;
}

void checksums_drop_good(struct checksums *checksums)
{
    keep_members(checksums, true);
}

struct gap {
    struct member *member;
    uint64_t start, end;
};

struct gaps {
    struct checksums *checksums;
    struct progress *progress;
    VECTOR(struct gap) list;
};

static bool list_gaps(struct gaps *gaps, struct member *member, struct error *error)
{
    struct arena *arena = &gaps->checksums->arena;
    struct crc_run gap = { 0 };
    uint64_t listed_until = 0;
    while (crc_runs_find_gap(&member->runs, listed_until, member->size, &gap)) {
        listed_until = member->place.frame ? gap.end : min_u64(gap.start + GAP_BYTES, gap.end);
        if (!vector_push(arena, &gaps->list, ((struct gap){ member, gap.start, listed_until }), error))
            return false;
    }
    /* Reading up to the end also finds the stated CRC. */
    return member->is_stated || listed_until == member->size ||
           vector_push(arena, &gaps->list, ((struct gap){ member, member->size, member->size }), error);
}

static bool pass_over(const struct checksums *checksums, const struct member *member, struct error *error)
{
    if (checksums->findings)
        findings_add_error(checksums->findings, error, member->place.file->path, NULL);
    return checksums->findings != NULL;
}

static bool read_gap(void *context, uint64_t index, struct sweep_worker *worker, struct error *error)
{
    struct gaps *gaps = context;
    const struct gap *gap = &gaps->list.items[index];
    (void)worker;
    if (gaps->checksums->is_interrupted && *gaps->checksums->is_interrupted)
        return error_set(error, ERROR_SYSTEM, "was interrupted");
    if (gaps->progress)
        progress_advance(gaps->progress, gap->end - gap->start);
    return member_read(gap->member, gap->start, gap->end, error) ||
           pass_over(gaps->checksums, gap->member, error);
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
    vector_each (member, &checksums->members) {
        if (member_is_good(member) || member_is_damaged(member))
            continue;
        error_set(error, ERROR_SYSTEM, "%s: %s could not be read to its end", member->place.file->path,
                  member->name);
        if (!pass_over(checksums, member, error))
            return false;
    }
    keep_members(checksums, false);
    return true;
}
