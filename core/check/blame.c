#include "check/blame.h"

#include "base/parallel.h"
#include "base/text.h"
#include "catalog/sources.h"

/* What is known of one member whose checksum differs. */
struct blame {
    bool has_bit;
    uint64_t bit_offset; /* in the member */
    struct array_name at_bit, first, last;
    uint64_t tensors;
};

struct blamer {
    const member_list *members;
    struct blame *blames;
    struct array_name name; /* of the array at hand */
};

static bool find_bit(void *context, size_t index, struct error *error)
{
    struct blamer *blamer = context;
    const struct member *member = &blamer->members->items[index];
    struct blame *blame = &blamer->blames[index];
    (void)error;
    blame->has_bit = crc_find_flipped_bit(member->stated_crc ^ member->runs.items[0].crc, member->size,
                                          &blame->bit_offset);
    return true;
}

static bool note_source(void *context, struct blob *blob, uint64_t offset, uint64_t size, struct error *error)
{
    struct blamer *blamer = context;
    struct blob_place place;
    const struct member *member =
        blob_locate(blob, offset, &place, error) ? members_find(blamer->members, &place) : NULL;
    if (!member)
        return true;
    struct blame *blame = &blamer->blames[member - blamer->members->items];
    if (!blame->tensors)
        blame->first = blamer->name;
    blame->tensors += !text_equals(blame->last.tensor, blamer->name.tensor);
    blame->last = blamer->name;
    if (blame->has_bit && !blame->at_bit.tensor &&
        member->place.offset + blame->bit_offset - place.offset < size)
        blame->at_bit = blamer->name;
    return true;
}

static void report_member(struct findings *findings, const struct member *member, const struct blame *blame)
{
    struct array_name name = blame->at_bit.tensor ? blame->at_bit : blame->first;
    const char *path = member->place.file->path, *of = name.moment ? " of " : "";
    const char *moment = name.moment ? name.moment : "";
    struct finding finding = { .kind = "checksum", .file = path, .tensor = name.tensor };
    if (!blame->tensors) {
        findings_add(findings, finding, "%s: the checksum of %s does not match", path, member->name);
    } else if (blame->tensors == 1) {
        findings_add(findings, finding, "%s: the checksum of %s does not match; it holds values of %s%s%s",
                     path, member->name, moment, of, name.tensor);
    } else if (blame->at_bit.tensor) {
        findings_add(findings, finding,
                     "%s: the checksum of %s does not match; it holds values of %" PRIu64
                     " tensors, and one flipped bit in %s%s%s would explain it",
                     path, member->name, blame->tensors, moment, of, name.tensor);
    } else {
        finding.tensor = NULL;
        findings_add(findings, finding,
                     "%s: the checksum of %s does not match; it holds values of %" PRIu64
                     " tensors, from %s%s%s to %s",
                     path, member->name, blame->tensors, moment, of, name.tensor, blame->last.tensor);
    }
}

bool blame_members(const member_list *members, const suspect_list *suspects, unsigned threads,
                   struct findings *findings, struct error *error)
{
    if (!members->count)
        return true;
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct blamer blamer = { .members = members,
                             .blames = arena_array(&scratch, members->count, sizeof *blamer.blames, error) };
    if (!blamer.blames || !parallel_run(members->count, threads, find_bit, &blamer, error))
        return false;
    struct error ignored; /* what cannot be located is not blamed */
    struct source_walk walk = { note_source, &blamer, 0, &ignored, NULL };
    vector_each (suspect, suspects) {
        blamer.name = suspect->name;
        sources_visit(&walk, suspect->values, 0, suspect->values->count);
    }
    for (size_t i = 0; i < members->count; i++)
        report_member(findings, &members->items[i], &blamer.blames[i]);
    return true;
}
