/* Which tensors a bad checksum touches. */
#include "check/verification.h"

#include "base/parallel.h"
#include "base/text.h"
#include "catalog/origin.h"

struct array_name {
    const char *tensor, *moment;
};

/* What is known of one member whose checksum differs. */
struct blame {
    bool has_bit;
    uint64_t bit_offset; /* in the member */
    struct array_name at_bit, first, last;
    uint64_t tensors;
};

struct blamer {
    const struct checksums *checksums;
    struct blame *blames;
    struct array_name name; /* of the array at hand */
};

static bool find_bit(void *context, size_t index, struct error *error)
{
    struct blamer *blamer = context;
    const struct member *member = &blamer->checksums->members.items[index];
    struct blame *blame = &blamer->blames[index];
    (void)error;
    blame->has_bit = crc_find_flipped_bit(member->stated_crc ^ member->runs.items[0].crc, member->size,
                                          &blame->bit_offset);
    return true;
}

static void note_origin(void *context, const struct blob_place *place, uint64_t size)
{
    struct blamer *blamer = context;
    const struct member *member = checksums_find(blamer->checksums, place);
    if (!member)
        return;
    struct blame *blame = &blamer->blames[member - blamer->checksums->members.items];
    if (!blame->tensors)
        blame->first = blamer->name;
    blame->tensors += !text_equals(blame->last.tensor, blamer->name.tensor);
    blame->last = blamer->name;
    if (blame->has_bit && !blame->at_bit.tensor &&
        member->place.offset + blame->bit_offset - place->offset < size)
        blame->at_bit = blamer->name;
}

static void note_subject(struct blamer *blamer, const struct subject *subject)
{
    blamer->name = (struct array_name){ subject->name, subject->moment };
    array_visit_origins(subject->values, 0, subject->values->count, note_origin, blamer);
    vector_each (copy, &subject->copies) {
        blamer->name.tensor = copy->name;
        array_visit_origins(copy->values, 0, copy->values->count, note_origin, blamer);
    }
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

bool verification_report_checksums(struct verification *verification, struct error *error)
{
    const struct checksums *checksums = &verification->checksums;
    size_t count = checksums->members.count;
    if (!count)
        return true;
    struct blamer blamer = { .checksums = checksums,
                             .blames =
                                 arena_array(&verification->arena, count, sizeof *blamer.blames, error) };
    if (!blamer.blames || !parallel_run(count, verification->model->engine.threads, find_bit, &blamer, error))
        return false;
    vector_each (subject, &verification->subjects)
        note_subject(&blamer, *subject);
    for (size_t i = 0; i < count; i++)
        report_member(&verification->findings, &checksums->members.items[i], &blamer.blames[i]);
    return true;
}
