/* One member of a zip, and as much of its CRC as has been seen. */
#pragma once

#include "check/crc_runs.h"
#include "container/blob.h"

enum { MEMBER_MOST_RUNS = 4096 }; /* scattered reads beyond that are repeated at the end */

struct member {
    struct blob_place place;
    uint64_t size;
    const char *name;
    uint32_t header_size; /* in one of DCP's items; else 0 */
    pthread_mutex_t lock;
    bool is_stated;      /* this and the fields below are under lock while threads share the member */
    uint32_t stated_crc; /* 0 if its writer recorded none */
    struct crc_runs runs;
};

typedef VECTOR(struct member) member_list;

/* Takes in those of the bytes that it has not seen yet. */
void member_see(struct member *member, uint64_t start, const void *bytes, size_t size);
/* Reads a range in order to see it. */
bool member_read(struct member *member, uint64_t start, uint64_t end, struct error *error);
/* Finds the stated CRC of an item's member, unless it is known. */
bool member_read_statement(struct member *member, struct error *error);

/* Both are false until it has been seen whole. */
bool member_is_good(const struct member *member);
bool member_is_damaged(const struct member *member);

void members_sort(member_list *members);
/* Among sorted members, the one that holds a place, or NULL. */
struct member *members_find(const member_list *members, const struct blob_place *place);
