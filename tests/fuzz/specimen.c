#include "specimen.h"

#include "base/text.h"
#include "container/zip.h"
#include "io/folder.h"

#include <string.h>
#include <zlib.h>

enum { MOST_FILE_BYTES = 4 << 20, ZIP_END_BYTES = 22 };

static uint8_t assembled[MOST_FILE_BYTES];
static size_t assembled_size;

static struct part *add_part(struct specimen_file *file, struct cursor content, bool is_pickle)
{
    struct part *part = arena_new(&lasting, struct part, &harness_error);
    REQUIRE(part && vector_push(&lasting, &file->parts, part, &harness_error));
    *part = (struct part){ .is_pickle = is_pickle, .original = content, .edited = content };
    return part;
}

/* Returns the archive's size, or 0 if none starts there. */
static size_t add_archive(struct specimen_file *file, const struct file *source, size_t start)
{
    const uint8_t *bytes = file->original.next + start;
    const uint8_t *end = memmem(bytes, file->original.left - start, "PK\5\6", 4);
    if (!end || !zip_has_signature(bytes))
        return 0;
    struct archive archive = { .original = { bytes, (size_t)(end - bytes) + ZIP_END_BYTES } };
    struct blob blob = { .file = source, .offset = start, .size = archive.original.left };
    zip_member_list listed = { 0 };
    if (!zip_list(&blob, &listed, &lasting, &harness_error))
        return 0;
    vector_each (entry, &listed) {
        uint32_t header_size;
        REQUIRE(zip_header_size(&blob, entry->header_offset, &header_size, &harness_error));
        struct member member = { entry->name,
                                 { bytes + entry->header_offset + header_size, entry->size },
                                 NULL };
        if (text_ends_with(entry->name, "/data.pkl"))
            member.part = add_part(file, member.content, true);
        REQUIRE(vector_push(&lasting, &archive.members, member, &harness_error));
    }
    REQUIRE(vector_push(&lasting, &file->archives, archive, &harness_error));
    return archive.original.left;
}

static void take_apart(struct specimen_file *file, const struct file *source)
{
    struct cursor all = file->original;
    size_t end = 0;
    for (size_t size; (size = add_archive(file, source, end));)
        end += size;
    if (end) {
        file->kind = text_ends_with(source->path, ".distcp") ? FILE_PACKED_ZIPS : FILE_ZIP;
    } else if (all.left > 8 && all.next[8] == '{' && little_endian(all.next, 8) <= all.left - 8) {
        file->kind = FILE_SAFETENSORS;
        add_part(file, (struct cursor){ all.next + 8, little_endian(all.next, 8) }, false);
    } else if (all.left && (*all.next == 0x80 || !memchr(all.next, 0, all.left))) {
        file->kind = FILE_PLAIN;
        add_part(file, all, *all.next == 0x80);
    }
}

static void add_file(struct specimen *specimen, const char *folder, const struct folder_entry *entry)
{
    CLEANUP(file_set_destroy) struct file_set files;
    file_set_init(&files);
    const struct file *source = file_open(&files, entry->path, &harness_error);
    struct specimen_file *file = arena_new(&lasting, struct specimen_file, &harness_error);
    REQUIRE(source && file && vector_push(&lasting, &specimen->files, file, &harness_error));
    file->folder = folder;
    file->original =
        (struct cursor){ file_load(source, 0, source->size, &lasting, &harness_error), source->size };
    file->name.original = file->name.edited =
        (struct cursor){ (const uint8_t *)entry->name, strlen(entry->name) };
    REQUIRE(file->original.next && vector_push(&lasting, &file->parts, &file->name, &harness_error));
    take_apart(file, source);
}

static void add_folder(struct specimen *specimen, const char *relative)
{
    const struct folder *folder =
        folder_open(harness_path(harness_path(CASES, specimen->name), relative), &lasting, &harness_error);
    for (size_t i = 0; folder && i < folder->entries.count; i++) {
        const struct folder_entry *entry = &folder->entries.items[i];
        if (entry->is_folder)
            add_folder(specimen, harness_path(relative, entry->name));
        else
            add_file(specimen, relative, entry);
    }
}

text_list specimen_names(void)
{
    text_list names = { 0 };
    const struct folder *cases = folder_open(CASES, &lasting, &harness_error);
    REQUIRE(cases);
    vector_each (entry, &cases->entries)
        REQUIRE(!entry->is_folder || vector_push(&lasting, &names, entry->name, &harness_error));
    return names;
}

struct specimen *specimen_load(const char *name)
{
    struct specimen *specimen = arena_new(&lasting, struct specimen, &harness_error);
    REQUIRE(specimen);
    specimen->name = name;
    add_folder(specimen, "checkpoint");
    add_folder(specimen, "base");
    return specimen;
}

const token_list *specimen_tokens(struct part *part)
{
    if (!part->tokens.count)
        part->tokens = (part->is_pickle ? tokens_of_pickle : tokens_of_text)(part->original);
    return &part->tokens;
}

static void put(const void *bytes, size_t size)
{
    REQUIRE(size <= sizeof assembled - assembled_size);
    if (bytes)
        memcpy(assembled + assembled_size, bytes, size);
    else
        memset(assembled + assembled_size, 0, size);
    assembled_size += size;
}

static void put_number(uint64_t number, size_t width)
{
    put(&number, width);
}

static struct cursor content_of(const struct member *member)
{
    return member->part ? member->part->edited : member->content;
}

/* The fields that a local header and a directory entry share. */
static void put_description(const struct member *member, bool has_checksums, size_t extra_size)
{
    struct cursor content = content_of(member);
    put(NULL, 10);
    put_number(has_checksums ? crc32_z(0, content.next, content.left) : 0, 4);
    put_number(content.left, 4);
    put_number(content.left, 4);
    put_number(strlen(member->name), 2);
    put_number(extra_size, 2);
}

/* The padding goes in the first header's extra field. */
static void put_zip(const struct archive *archive, bool has_checksums, size_t padding)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    size_t start = assembled_size, count = archive->members.count;
    size_t *offsets = arena_array(&scratch, count, sizeof *offsets, &harness_error);
    REQUIRE(offsets);
    for (size_t i = 0; i < count; i++) {
        const struct member *member = &archive->members.items[i];
        offsets[i] = assembled_size - start;
        put("PK\3\4", 4);
        put_description(member, has_checksums, i ? 0 : padding);
        put(member->name, strlen(member->name));
        put(NULL, i ? 0 : padding);
        put(content_of(member).next, content_of(member).left);
    }
    size_t directory = assembled_size;
    for (size_t i = 0; i < count; i++) {
        const struct member *member = &archive->members.items[i];
        put("PK\1\2\0\0", 6);
        put_description(member, has_checksums, 0);
        put(NULL, 10);
        put_number(offsets[i], 4);
        put(member->name, strlen(member->name));
    }
    size_t directory_size = assembled_size - directory;
    put("PK\5\6\0\0\0\0", 8);
    put_number(count, 2);
    put_number(count, 2);
    put_number(directory_size, 4);
    put_number(directory - start, 4);
    put(NULL, 2);
}

static bool is_edited(const struct archive *archive)
{
    vector_each (member, &archive->members)
        if (content_of(member).next != member->content.next)
            return true;
    return false;
}

/* DCP's metadata has each item's place, so an item keeps its size. torch's own padding leaves the room. */
static void put_packed_zip(const struct archive *archive)
{
    size_t start = assembled_size;
    if (is_edited(archive))
        put_zip(archive, true, 0);
    size_t least = assembled_size - start;
    assembled_size = start;
    if (least && least <= archive->original.left)
        put_zip(archive, true, archive->original.left - least);
    else
        put(archive->original.next, archive->original.left);
}

struct cursor specimen_assemble(const struct specimen_file *file)
{
    const struct part *first = file->parts.items[file->parts.count > 1];
    assembled_size = 0;
    switch (file->kind) {
    case FILE_OPAQUE:
        break;
    case FILE_PLAIN:
        return first->edited;
    case FILE_SAFETENSORS:
        put_number(first->edited.left, 8);
        put(first->edited.next, first->edited.left);
        put(first->original.next + first->original.left, file->original.left - 8 - first->original.left);
        break;
    case FILE_ZIP:
        if (is_edited(file->archives.items))
            put_zip(file->archives.items, true, 0);
        break;
    case FILE_PACKED_ZIPS:
        vector_each (archive, &file->archives)
            put_packed_zip(archive);
        break;
    }
    return assembled_size ? (struct cursor){ assembled, assembled_size } : file->original;
}

struct cursor specimen_unchecked_zip(const struct archive *archive)
{
    assembled_size = 0;
    put_zip(archive, false, 0);
    return (struct cursor){ assembled, assembled_size };
}
