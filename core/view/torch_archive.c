#include "view/torch_archive.h"

#include <stdio.h>
#include <string.h>

enum {
    ZIP64_VERSION = 45,
    ZIP64_EXTRA_ID = 1,
    ZIP64_END_BYTES = 44, /* after the field that says so */
    EXTRA_HEADER_BYTES = 4,
    LOCAL_HEADER_BYTES = 30,
    FIRST_DATE = 0x21, /* 1 January 1980 */
    DATA_ALIGNMENT = 64,
};

/* Sizes and offsets always go in zip64's fields, so that small files test the code that large ones need. */
struct zip_writer {
    struct splice *out, directory;
    uint64_t start, members;
};

static void write_zeros(struct splice *out, size_t size)
{
    static const uint8_t zeros[DATA_ALIGNMENT];
    splice_bytes(out, zeros, size);
}

/* What a local header and a directory entry have in common. */
static void write_description(struct splice *out, const char *name, uint64_t size, size_t extra_size)
{
    splice_integer(out, ZIP64_VERSION, 2);
    write_zeros(out, 6); /* flags, method and time */
    splice_integer(out, FIRST_DATE, 2);
    write_zeros(out, 4); /* the CRC */
    splice_integer(out, min_u64(size, UINT32_MAX), 4);
    splice_integer(out, min_u64(size, UINT32_MAX), 4);
    splice_integer(out, strlen(name), 2);
    splice_integer(out, extra_size, 2);
}

static void write_zip64_extra(struct splice *out, const uint64_t *fields, size_t count)
{
    splice_integer(out, ZIP64_EXTRA_ID, 2);
    splice_integer(out, count * sizeof *fields, 2);
    for (size_t i = 0; i < count; i++)
        splice_integer(out, fields[i], sizeof *fields);
}

static void write_directory_entry(struct splice *out, const char *name, uint64_t size, uint64_t offset)
{
    const uint64_t fields[] = { size, size, offset };
    splice_text(out, "PK\1\2");
    splice_integer(out, ZIP64_VERSION, 2);
    write_description(out, name, UINT32_MAX, EXTRA_HEADER_BYTES + sizeof fields);
    write_zeros(out, 10); /* the comment's length, the disk and the attributes */
    splice_integer(out, UINT32_MAX, 4);
    splice_text(out, name);
    write_zip64_extra(out, fields, COUNT_OF(fields));
}

/* The member's `size` bytes must follow. */
static void begin_member(struct zip_writer *zip, const char *name, uint64_t size)
{
    const uint64_t fields[] = { size, size };
    uint64_t offset = zip->out->size - zip->start;
    size_t extra_size = EXTRA_HEADER_BYTES + sizeof fields + EXTRA_HEADER_BYTES;
    size_t padding = -(offset + LOCAL_HEADER_BYTES + strlen(name) + extra_size) % DATA_ALIGNMENT;
    splice_text(zip->out, "PK\3\4");
    write_description(zip->out, name, size, extra_size + padding);
    splice_text(zip->out, name);
    write_zip64_extra(zip->out, fields, COUNT_OF(fields));
    splice_text(zip->out, "FB");
    splice_integer(zip->out, padding, 2);
    write_zeros(zip->out, padding);
    write_directory_entry(&zip->directory, name, size, offset);
    zip->members++;
}

static void add_text_member(struct zip_writer *zip, const char *name, const char *text)
{
    begin_member(zip, name, strlen(text));
    splice_text(zip->out, text);
}

static void write_end(struct zip_writer *zip)
{
    struct splice *out = zip->out;
    uint64_t offset = out->size - zip->start, size = zip->directory.size;
    splice_join(out, &zip->directory);

    splice_text(out, "PK\6\6");
    splice_integer(out, ZIP64_END_BYTES, 8);
    splice_integer(out, ZIP64_VERSION, 2);
    splice_integer(out, ZIP64_VERSION, 2);
    write_zeros(out, 8); /* the disks' numbers */
    splice_integer(out, zip->members, 8);
    splice_integer(out, zip->members, 8);
    splice_integer(out, size, 8);
    splice_integer(out, offset, 8);

    splice_text(out, "PK\6\7");
    write_zeros(out, 4);
    splice_integer(out, offset + size, 8);
    splice_integer(out, 1, 4); /* the number of disks */

    splice_text(out, "PK\5\6");
    write_zeros(out, 4);
    splice_integer(out, min_u64(zip->members, UINT16_MAX), 2);
    splice_integer(out, min_u64(zip->members, UINT16_MAX), 2);
    splice_integer(out, min_u64(size, UINT32_MAX), 4);
    splice_integer(out, min_u64(offset, UINT32_MAX), 4);
    write_zeros(out, 2); /* the comment's length */
}

void torch_archive_write(struct splice *out, struct pickle_writer *pickle)
{
    struct zip_writer zip = { out, { .arena = out->arena, .error = out->error }, out->size, 0 };
    pickle_stop(pickle);
    begin_member(&zip, "archive/data.pkl", pickle->out.size);
    splice_join(out, &pickle->out);
    add_text_member(&zip, "archive/byteorder", "little");
    for (size_t key = 0; key < pickle->storages.count; key++) {
        char name[40];
        snprintf(name, sizeof name, "archive/data/%zu", key);
        begin_member(&zip, name, array_bytes(pickle->storages.items[key]));
        splice_array(out, pickle->storages.items[key]);
    }
    add_text_member(&zip, "archive/version", "3\n");
    write_end(&zip);
    splice_free(&zip.directory);
}

bool torch_archive_save(struct pickle_writer *pickle, struct node *folder, const char *name)
{
    CLEANUP(splice_free) struct splice out = { .arena = pickle->out.arena, .error = pickle->out.error };
    torch_archive_write(&out, pickle);
    return splice_save(&out, folder, name);
}

enum { FRAME_HEAD, FRAME_VALUES, FRAME_TAIL };

static const struct array **make_frame(const struct tensor_archiver *archiver, const struct array *values)
{
    CLEANUP(pickle_free) struct pickle_writer pickle = pickle_start(archiver->arena, archiver->error);
    CLEANUP(splice_free) struct splice out = { .arena = archiver->arena, .error = archiver->error };
    if (archiver->key) {
        pickle_begin(&pickle, PICKLE_DICT);
        pickle_text(&pickle, archiver->key);
    }
    pickle_tensor(&pickle, values);
    if (archiver->key)
        pickle_end(&pickle, PICKLE_DICT);
    torch_archive_write(&out, &pickle);
    return splice_finish(&out) ? out.parts.items : NULL;
}

static const struct array **find_frame(struct tensor_archiver *archiver, const struct array *values)
{
    char kind[sizeof(struct shape_text) + 16];
    snprintf(kind, sizeof kind, "%d%s", (int)values->dtype, shape_text(&values->shape).text);
    const struct array **frame = map_get(&archiver->frames, kind);
    if (frame || !(frame = make_frame(archiver, values)))
        return frame;
    const char *kept = arena_string(archiver->arena, kind, strlen(kind), archiver->error);
    return kept && map_put(&archiver->frames, archiver->arena, kept, frame, archiver->error) ? frame : NULL;
}

bool tensor_archiver_append(struct tensor_archiver *archiver, struct node *file, const struct array *values,
                            const char *name)
{
    const struct array **frame = find_frame(archiver, values);
    return frame && node_append(file, frame[FRAME_HEAD], NULL, archiver->arena, archiver->error) &&
           node_append(file, values, name, archiver->arena, archiver->error) &&
           node_append(file, frame[FRAME_TAIL], NULL, archiver->arena, archiver->error);
}
