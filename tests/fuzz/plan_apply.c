#include "plan.h"

#include "base/map.h"
#include "base/shape.h"
#include "base/text.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* What a file of the scratch folder holds now. */
struct written {
    bool is_original;
    char path[PATH_MAX / 4];
};

static struct map written_by_case;

size_t plan_size(size_t edits)
{
    return offsetof(struct plan, edits) + edits * sizeof(struct edit);
}

size_t plan_read(struct plan *plan, struct cursor input)
{
    size_t size = min_u64(input.left, sizeof *plan), count = 0;
    *plan = (struct plan){ 0 };
    memcpy(plan, input.next, size);
    plan->case_name[sizeof plan->case_name - 1] = '\0';
    for (; plan_size(count + 1) <= size; count++) {
        plan->edits[count].kind %= EDIT_KINDS;
        plan->edits[count].size %= sizeof plan->edits->bytes + 1;
    }
    return count;
}

/* An edit, with its indices resolved. */
struct aimed {
    const struct edit *edit;
    const struct specimen_file *file;
    const struct part *part;
    size_t index;
};

static bool hits(const struct aimed *aimed, const struct part *part, size_t index)
{
    if (aimed->edit->kind != EDIT_TOKEN_EVERYWHERE && index != aimed->index)
        return false;
    struct cursor token = part->tokens.items[index].bytes,
                  wanted = aimed->part->tokens.items[aimed->index].bytes;
    bool is_equal = token.left == wanted.left;
    for (size_t i = 0; is_equal && i < token.left; i++) /* libFuzzer would learn from memcmp */
        is_equal = token.next[i] == wanted.next[i];
    return is_equal;
}

static void edit_part(struct part *part, const struct aimed *all, size_t count, struct arena *arena)
{
    enum { MOST_GROWTH_BYTES = 64 << 10 };
    const struct aimed *near[MOST_EDITS];
    size_t near_count = 0, size = 0, changes = 0;
    for (const struct aimed *aimed = all; aimed < all + count; aimed++)
        if (aimed->edit->kind <= EDIT_TOKEN_EVERYWHERE &&
            (aimed->edit->kind != EDIT_TOKEN || aimed->part == part))
            near[near_count++] = aimed;
    part->edited = part->original;
    if (!near_count)
        return;
    size_t room = part->original.left + MOST_GROWTH_BYTES;
    static uint8_t bytes[1 << 20];
    REQUIRE(room <= sizeof bytes);
    for (size_t index = 0; index < specimen_tokens(part)->count; index++) {
        struct cursor token = part->tokens.items[index].bytes;
        for (size_t i = 0; i < near_count; i++)
            if (hits(near[i], part, index)) {
                token = (struct cursor){ near[i]->edit->bytes, near[i]->edit->size };
                changes++;
            }
        for (size_t i = 0; i < token.left && size < room; i++)
            bytes[size++] = token.next[i];
    }
    if (changes)
        part->edited = (struct cursor){ arena_copy(arena, bytes, size, &harness_error), size };
}

static struct cursor damage(struct cursor content, const struct edit *edit, const struct specimen *specimen,
                            struct arena *arena)
{
    size_t at = edit->position % (content.left + 1);
    if (edit->kind == EDIT_COPY)
        return specimen->files.items[edit->position % specimen->files.count]->original;
    if (edit->kind == EDIT_TRUNCATE)
        return (struct cursor){ content.next, at };
    uint8_t *copy = arena_copy(arena, content.next, content.left, &harness_error);
    REQUIRE(copy);
    memcpy(copy + at, edit->bytes, min_u64(edit->size, content.left - at));
    return (struct cursor){ copy, content.left };
}

static void make_folders(char *path)
{
    for (char *slash = path + strlen(scratch_folder); (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0755);
    }
}

/* A name that could lead elsewhere, or that is taken, leaves the file out. */
static void write_file(struct written *written, const struct specimen *specimen,
                       const struct specimen_file *file, struct cursor content)
{
    struct cursor name = file->name.edited;
    snprintf(written->path, sizeof written->path, "%s/%s/%s/%.*s", scratch_folder, specimen->name,
             file->folder, (int)min_u64(name.left, NAME_MAX), name.next);
    if (memchr(name.next, '/', name.left)) {
        *written = (struct written){ 0 };
        return;
    }
    make_folders(written->path);
    if (access(written->path, F_OK) == 0)
        *written = (struct written){ 0 };
    else
        harness_write(written->path, content);
}

static bool is_touched(const struct specimen_file *file, const struct aimed *all, size_t count)
{
    vector_each (part, &file->parts)
        if ((*part)->edited.next != (*part)->original.next)
            return true;
    for (size_t i = 0; i < count; i++)
        if (all[i].file == file)
            return true;
    return false;
}

void plan_apply(const struct edit *edits, size_t count, struct specimen *specimen)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct aimed aimed[MOST_EDITS];
    struct written *written = map_get(&written_by_case, specimen->name);
    REQUIRE(written ||
            ((written = arena_array(&lasting, specimen->files.count, sizeof *written, &harness_error)) &&
             map_put(&written_by_case, &lasting, specimen->name, written, &harness_error)));
    for (size_t i = 0; i < count; i++) {
        const struct specimen_file *file = specimen->files.items[edits[i].file % specimen->files.count];
        struct part *part = file->parts.items[edits[i].part % file->parts.count];
        aimed[i] = (struct aimed){ &edits[i], file, part, edits[i].position % specimen_tokens(part)->count };
    }
    for (size_t f = 0; f < specimen->files.count; f++) {
        vector_each (part, &specimen->files.items[f]->parts)
            edit_part(*part, aimed, count, &scratch);
        if (!written[f].is_original || is_touched(specimen->files.items[f], aimed, count)) {
            unlink(written[f].path);
            written[f] = (struct written){ 0 };
        }
    }
    for (size_t f = 0; f < specimen->files.count; f++) {
        const struct specimen_file *file = specimen->files.items[f];
        if (written[f].is_original)
            continue;
        struct cursor content = specimen_assemble(file);
        for (size_t i = 0; i < count; i++)
            if (aimed[i].file == file && edits[i].kind >= EDIT_OVERWRITE)
                content = damage(content, &edits[i], specimen, &scratch);
        written[f].is_original = !is_touched(file, aimed, count);
        write_file(&written[f], specimen, file, content);
    }
}
