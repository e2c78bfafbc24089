#include "check/member.h"

#include "base/cursor.h"
#include "check/crc.h"
#include "container/zip.h"
#include "io/advice.h"

#include <stdlib.h>
#include <string.h>

enum { READ_BYTES = 256 << 10 };

static void see_up_to(struct member *member, uint64_t start, const char *bytes, size_t size, size_t most_runs)
{
    pthread_mutex_lock(&member->lock);
    for (struct crc_run run = { .end = start };
         crc_runs_find_gap(&member->runs, run.end, start + size, &run);) {
        pthread_mutex_unlock(&member->lock);
        run.crc = crc_update(0, bytes + (run.start - start), run.end - run.start);
        pthread_mutex_lock(&member->lock);
        crc_runs_add(&member->runs, run, most_runs);
    }
    pthread_mutex_unlock(&member->lock);
}

void member_see(struct member *member, uint64_t start, const void *bytes, size_t size)
{
    struct error ignored; /* it is met again at the end */
    see_up_to(member, start, bytes, size, MEMBER_MOST_RUNS);
    /* A decoder stands here now, and would have to start over later. */
    if (member->place.frame && start + size == member->size)
        member_read_statement(member, &ignored);
}

bool member_read(struct member *member, uint64_t start, uint64_t end, struct error *error)
{
    _Alignas(64) char buffer[READ_BYTES];
    struct blob_place place = member->place;
    for (uint64_t at = start, size; at < end; at += size) {
        size = min_u64(sizeof buffer, end - at);
        place.offset = member->place.offset + at;
        if (!place.frame)
            file_prefetch_along(place.file, member->place.offset + start, member->place.offset + end,
                                place.offset, size);
        if (!blob_place_read(&place, size, buffer, error))
            return false;
        see_up_to(member, at, buffer, size, SIZE_MAX);
    }
    return end < member->size || member_read_statement(member, error);
}

bool member_read_statement(struct member *member, struct error *error)
{
    pthread_mutex_lock(&member->lock);
    bool is_stated = member->is_stated =
        member->is_stated || zip_read_stated_crc(member->place, member->size, member->header_size,
                                                 member->name, &member->stated_crc, error);
    pthread_mutex_unlock(&member->lock);
    return is_stated;
}

static bool is_decided(const struct member *member)
{
    const struct crc_run *run = member->runs.items;
    return member->is_stated && member->runs.count == 1 && run->start == 0 && run->end == member->size;
}

bool member_is_good(const struct member *member)
{
    return is_decided(member) &&
           (member->runs.items->crc == member->stated_crc || (member->header_size && !member->stated_crc));
}

bool member_is_damaged(const struct member *member)
{
    return is_decided(member) && !member_is_good(member);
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

void members_sort(member_list *members)
{
    if (members->count)
        qsort(members->items, members->count, sizeof *members->items, compare_members);
}

struct member *members_find(const member_list *members, const struct blob_place *place)
{
    return members->count
               ? bsearch(place, members->items, members->count, sizeof *members->items, compare_place)
               : NULL;
}
