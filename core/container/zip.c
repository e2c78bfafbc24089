#include "container/zip.h"

#include "base/shape.h"

#include <string.h>
#include <zlib.h>

enum {
    LOCAL_HEADER_BYTES = 30,
    ENTRY_BYTES = 46,
    END_BYTES = 22,
    LOCATOR_BYTES = 20,
    END64_BYTES = 56,
    DESCRIPTOR_BYTES = 16,
    TAIL_BYTES = 2048,
    FIRST_ENTRY_BYTES = 1024,
    MAX_DIRECTORY_BYTES = 1 << 30,
    FLAG_HAS_DESCRIPTOR = 8,
    EXTRA_ZIP64 = 1,
};

#define SIZE_IN_DESCRIPTOR UINT64_MAX

static bool has_signature(const uint8_t *record, const char *signature)
{
    return memcmp(record, signature, 4) == 0;
}

bool zip_has_signature(const uint8_t start[4])
{
    return has_signature(start, "PK\3\4");
}

static bool damaged(struct error *error, const char *what)
{
    return error_set(error, ERROR_CORRUPT, "is a damaged zip: %s", what);
}

static bool check_stored(uint64_t method, struct error *error)
{
    if (method == 0)
        return true;
    error_set(error, ERROR_UNSUPPORTED, "is a compressed zip, which torch.save never writes");
    return error_hint(error, "Use the file as it was saved, or repack it with `zip -0`.");
}

struct directory {
    uint64_t entries, size, offset;
};

static bool read_archive(const struct blob *archive, uint64_t offset, uint64_t size, void *out,
                         struct error *error)
{
    if (offset > archive->size || size > archive->size - offset)
        return error_set(error, ERROR_INCOMPLETE, "%s: is cut short at %" PRIu64 " bytes",
                         archive->file->path, archive->offset + archive->size);
    return blob_place_read(&(struct blob_place){ archive->file, archive->frame, archive->offset + offset },
                           size, out, error);
}

/* A small archive's whole directory is in here, and going back in a compressed one means starting over. */
struct tail {
    const struct blob *archive;
    uint64_t start;
    uint8_t bytes[TAIL_BYTES];
};

static bool read_through_tail(const struct tail *tail, uint64_t offset, uint64_t size, void *out,
                              struct error *error)
{
    if (offset < tail->start || offset > tail->archive->size || size > tail->archive->size - offset)
        return read_archive(tail->archive, offset, size, out, error);
    memcpy(out, tail->bytes + (offset - tail->start), size);
    return true;
}

static bool find_directory(const struct tail *tail, struct directory *directory, struct error *error)
{
    const char *path = tail->archive->file->path;
    uint64_t size = tail->archive->size;
    uint8_t last[LOCATOR_BYTES + END_BYTES] = { 0 }, end64[END64_BYTES];
    const uint8_t *end = last + LOCATOR_BYTES;
    if (size >= sizeof last && !read_through_tail(tail, size - sizeof last, sizeof last, last, error))
        return false;
    if (!has_signature(end, "PK\5\6"))
        return error_set(error, ERROR_INCOMPLETE,
                         "%s: is cut short at %" PRIu64 " bytes: its zip directory is missing", path, size);
    *directory = (struct directory){ little_endian(end + 10, 2), little_endian(end + 12, 4),
                                     little_endian(end + 16, 4) };
    if (has_signature(last, "PK\6\7")) {
        if (!read_through_tail(tail, little_endian(last + 8, 8), sizeof end64, end64, error))
            return false;
        if (!has_signature(end64, "PK\6\6"))
            return damaged(error, "its zip64 record is missing") || error_prefix(error, "%s", path);
        *directory = (struct directory){ little_endian(end64 + 32, 8), little_endian(end64 + 40, 8),
                                         little_endian(end64 + 48, 8) };
    }
    return true;
}

/* Replaces each field that overflowed 32 bits with its value from the zip64 extra. */
static bool widen_fields(struct cursor extras, uint64_t *fields, size_t count, struct error *error)
{
    while (extras.left >= 4) {
        const uint8_t *head = cursor_take(&extras, 4, error);
        size_t size = little_endian(head + 2, 2);
        struct cursor extra = { cursor_take(&extras, size, error), size };
        if (!extra.next)
            return false;
        for (size_t i = 0; little_endian(head, 2) == EXTRA_ZIP64 && i < count; i++)
            if (fields[i] == UINT32_MAX && !cursor_integer(&extra, 8, &fields[i], error))
                return false;
    }
    return true;
}

static bool take_entry(zip_member_list *members, struct cursor *in, uint64_t data_end, struct arena *arena,
                       struct error *error)
{
    const uint8_t *entry = cursor_take(in, ENTRY_BYTES, error);
    if (!entry || !has_signature(entry, "PK\1\2"))
        return damaged(error, "its directory is malformed");
    size_t name_size = little_endian(entry + 28, 2), extra_size = little_endian(entry + 30, 2);
    const uint8_t *variable = cursor_take(in, name_size + extra_size + little_endian(entry + 32, 2), error);
    enum { SIZE, PACKED_SIZE, OFFSET };
    uint64_t fields[] = { little_endian(entry + 24, 4), little_endian(entry + 20, 4),
                          little_endian(entry + 42, 4) };
    if (!variable ||
        !widen_fields((struct cursor){ variable + name_size, extra_size }, fields, COUNT_OF(fields), error))
        return damaged(error, "its directory is malformed");
    if (!check_stored(little_endian(entry + 10, 2), error))
        return false;
    if (fields[SIZE] != fields[PACKED_SIZE] || fields[OFFSET] > data_end ||
        fields[SIZE] > data_end - fields[OFFSET])
        return damaged(error, "a member lies outside the file");

    struct zip_member member = { fields[OFFSET], fields[SIZE], (uint32_t)little_endian(entry + 16, 4),
                                 arena_string(arena, variable, name_size, error) };
    return member.name && vector_push(arena, members, member, error);
}

static bool list_members(const struct blob *archive, bool is_first_enough, zip_member_list *members,
                         struct arena *arena, struct error *error)
{
    struct tail tail = { .archive = archive, .start = archive->size - min_u64(archive->size, TAIL_BYTES) };
    struct directory directory;
    if (!read_archive(archive, tail.start, archive->size - tail.start, tail.bytes, error) ||
        !find_directory(&tail, &directory, error))
        return false;
    if (directory.size > min_u64(archive->size, MAX_DIRECTORY_BYTES))
        return damaged(error, "its directory is too large") || error_prefix(error, "%s", archive->file->path);
    if (is_first_enough)
        directory = (struct directory){ 1, min_u64(directory.size, FIRST_ENTRY_BYTES), directory.offset };
    uint8_t *bytes = arena_array(arena, 1, directory.size + 1, error);
    if (!bytes || !read_through_tail(&tail, directory.offset, directory.size, bytes, error))
        return false;
    struct cursor in = { bytes, directory.size };
    for (uint64_t i = 0; i < directory.entries; i++)
        if (!take_entry(members, &in, directory.offset, arena, error))
            return error_prefix(error, "%s", archive->file->path);
    return true;
}

bool zip_list(const struct blob *archive, zip_member_list *members, struct arena *arena, struct error *error)
{
    return list_members(archive, false, members, arena, error);
}

const struct zip_member *zip_first_member(const struct file *file, struct arena *arena, struct error *error)
{
    zip_member_list members = { 0 };
    struct blob archive = { .file = file, .size = file->size };
    return list_members(&archive, true, &members, arena, error) ? members.items : NULL;
}

static bool index_member(struct zip *zip, struct zip_member *member, struct arena *arena, struct error *error)
{
    char *slash = strchr(member->name, '/');
    if (!slash)
        return true;
    *slash = '\0';
    zip->folder = zip->folder ? zip->folder : member->name;
    if (strcmp(member->name, zip->folder) != 0)
        return true;
    if (map_get(&zip->members, slash + 1))
        return damaged(error, "two members have one name");
    return map_put(&zip->members, arena, slash + 1, member, error);
}

bool zip_open(struct zip *zip, const struct file *file, struct arena *arena, struct error *error)
{
    zip_member_list members = { 0 };
    *zip = (struct zip){ 0 };
    if (!zip_list(&(struct blob){ .file = file, .size = file->size }, &members, arena, error))
        return false;
    vector_each (member, &members)
        if (!index_member(zip, member, arena, error))
            return error_prefix(error, "%s", file->path);
    return true;
}

bool zip_header_size(const struct blob *archive, uint64_t header_offset, uint32_t *size, struct error *error)
{
    uint8_t header[LOCAL_HEADER_BYTES];
    if (!read_archive(archive, header_offset, sizeof header, header, error))
        return false;
    if (!zip_has_signature(header))
        return damaged(error, "a member is not where its directory says") ||
               error_prefix(error, "%s", archive->file->path);
    *size = (uint32_t)(sizeof header + little_endian(header + 26, 2) + little_endian(header + 28, 2));
    return true;
}

static bool check_crc(struct cursor content, uint64_t crc, struct error *error)
{
    return crc == 0 || crc32_z(0, content.next, content.left) == crc ||
           damaged(error, "a checksum does not match");
}

bool zip_load(const struct zip_member *member, const struct file *file, struct cursor *content,
              struct arena *arena, struct error *error)
{
    uint32_t header_size;
    if (!zip_header_size(&(struct blob){ .file = file, .size = file->size }, member->header_offset,
                         &header_size, error))
        return false;
    *content =
        (struct cursor){ file_load(file, member->header_offset + header_size, member->size, arena, error),
                         member->size };
    return content->next &&
           (check_crc(*content, member->crc, error) || error_prefix(error, "%s", file->path));
}

const char *zip_take_header(struct cursor *in, uint64_t *stated_size, struct arena *arena,
                            struct error *error)
{
    const uint8_t *header = cursor_take(in, LOCAL_HEADER_BYTES, error);
    if (!header || !(zip_has_signature(header) || damaged(error, "a member is missing")) ||
        !check_stored(little_endian(header + 8, 2), error))
        return NULL;
    size_t name_size = little_endian(header + 26, 2);
    const uint8_t *variable = cursor_take(in, name_size + little_endian(header + 28, 2), error);
    const char *name = variable ? arena_string(arena, variable, name_size, error) : NULL;
    *stated_size = header[6] & FLAG_HAS_DESCRIPTOR ? SIZE_IN_DESCRIPTOR : little_endian(header + 22, 4);
    const char *slash = name ? strchr(name, '/') : NULL;
    return slash ? slash + 1 : name;
}

bool zip_take_content(struct cursor *in, uint64_t stated_size, struct cursor *content, struct error *error)
{
    if (stated_size != SIZE_IN_DESCRIPTOR) {
        *content = (struct cursor){ cursor_take(in, stated_size, error), stated_size };
        return content->next != NULL;
    }
    /* The member ends at the first descriptor that states its own distance from the start. */
    for (size_t size = 0; size + DESCRIPTOR_BYTES <= in->left; size++) {
        const uint8_t *descriptor = in->next + size;
        if (has_signature(descriptor, "PK\7\b") && little_endian(descriptor + 8, 4) == size) {
            *content = (struct cursor){ cursor_take(in, size + DESCRIPTOR_BYTES, error), size };
            return check_crc(*content, little_endian(descriptor + 4, 4), error);
        }
    }
    return error_set(error, ERROR_INCOMPLETE, "ends inside a zip member");
}

/* torch states the CRC in a descriptor after the data, which is far cheaper to reach than an item's
 * directory. Other writers of zips state it in the local header. */
bool zip_read_stated_crc(struct blob_place data, uint64_t data_size, uint32_t header_size, const char *name,
                         uint32_t *crc, struct error *error)
{
    enum { ITEM_END_BYTES = 4096 }; /* more than torch puts after an item's storage */
    uint8_t record[ITEM_END_BYTES] = { 0 };
    struct blob_place place = data;
    size_t size = sizeof record; /* so that a frame reaches its own checksum, if it has one */
    place.offset += data_size;
    if (!(place.frame ? zstd_read(place.frame, place.offset, &size, record, error)
                      : blob_place_read(&place, DESCRIPTOR_BYTES, record, error)))
        return false;
    *crc = (uint32_t)little_endian(record + 4, 4);
    if (has_signature(record, "PK\7\b") && little_endian(record + 8, 4) == (uint32_t)data_size)
        return true;

    place.offset = data.offset - header_size;
    if (!blob_place_read(&place, 26, record, error))
        return false;
    *crc = (uint32_t)little_endian(record + 14, 4);
    return (!(record[6] & FLAG_HAS_DESCRIPTOR) &&
            little_endian(record + 22, 4) == min_u64(data_size, UINT32_MAX)) ||
           error_set(error, ERROR_CORRUPT, "%s: the checksum of %s is missing or damaged", place.file->path,
                     name);
}
