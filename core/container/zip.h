/* The uncompressed zip and zip64 archives that torch.save writes. */
#pragma once

#include "base/cursor.h"
#include "container/blob.h"

struct zip_member {
    uint64_t header_offset, size;
    uint32_t crc;
    char *name;
};

typedef VECTOR(struct zip_member) zip_member_list;

struct zip {
    const char *folder; /* the one that holds every member */
    struct map members; /* by name inside that folder */
};

bool zip_has_signature(const uint8_t start[4]);

/* Reads the central directory of the archive that fills a plain or compressed blob. */
bool zip_list(const struct blob *archive, zip_member_list *members, struct arena *arena, struct error *error);
/* The same for a whole file, by name. */
bool zip_open(struct zip *zip, const struct file *file, struct arena *arena, struct error *error);
/* Costs two small reads, however long the directory is. */
const struct zip_member *zip_first_member(const struct file *file, struct arena *arena, struct error *error);
/* Reads a whole member and checks its CRC, if it has one. */
bool zip_load(const struct zip_member *member, const struct file *file, struct cursor *content,
              struct arena *arena, struct error *error);
/* The distance from a member's local header to its data. */
bool zip_header_size(const struct blob *archive, uint64_t header_offset, uint32_t *size, struct error *error);

/* For the start of an archive whose directory is out of reach: takes a local header and gives the name
 * inside the top folder. zip_take_content then takes the member, which must be wholly in `in`. */
const char *zip_take_header(struct cursor *in, uint64_t *stated_size, struct arena *arena,
                            struct error *error);
bool zip_take_content(struct cursor *in, uint64_t stated_size, struct cursor *content, struct error *error);
/* The CRC that such an archive states for the member whose data is at `data`. `name` is for messages. */
bool zip_read_stated_crc(struct blob_place data, uint64_t data_size, uint32_t header_size, const char *name,
                         uint32_t *crc, struct error *error);
