#include "format/pytorch/rank_stencil.h"

#include "base/text.h"
#include "container/pickle_token.h"

#include <stdlib.h>

enum hole_kind { RIGID, ANY_INTEGER, ANY_TEXT, RANK, COORDINATE };

/* One opcode that may differ. */
struct hole {
    size_t start, end;
    enum hole_kind kind;
    unsigned axis; /* of a coordinate */
};

/* What a value makes of those that follow it. */
enum cue { NO_CUE, IDLE_NUMBER_KEY, RANK_KEY, COORDINATES_KEY, GROUP_NAMES_KEY };

static const struct {
    const char *text;
    enum cue cue;
} cues[] = {
    { "_hash", IDLE_NUMBER_KEY },
    { "_thread_id", IDLE_NUMBER_KEY },
    { "cuda", IDLE_NUMBER_KEY },
    { "npu", IDLE_NUMBER_KEY },
    { "_rank", RANK_KEY },
    { "_coordinate_on_dim", COORDINATES_KEY },
    { "_dim_group_names", GROUP_NAMES_KEY },
};

/* What is known of a value in the memo. */
struct note {
    enum cue cue;
    enum cue under; /* the key whose value it is part of */
    size_t hole;    /* one more than the index of a group's name among the holes, or 0 */
};

struct cutter {
    struct stencil *stencil;
    struct arena *arena;
    struct error *error;
    VECTOR(struct note) memo;
    struct note top;
    enum cue under;
    struct shape coordinates;
};

static bool is_spelled(struct cursor bytes, const char *text)
{
    return bytes.left == strlen(text) && memcmp(bytes.next, text, bytes.left) == 0;
}

static bool is_device(struct cursor bytes)
{
    char text[16] = "";
    memcpy(text, bytes.next, bytes.left < sizeof text ? bytes.left : 0);
    return text_match(text, "cuda:#", NULL) || text_match(text, "npu:#", NULL);
}

static bool add_hole(struct cutter *cutter, struct hole hole, enum hole_kind kind)
{
    hole.kind = kind;
    return vector_push(cutter->arena, &cutter->stencil->holes, hole, cutter->error);
}

static bool cut_integer(struct cutter *cutter, const struct token *token, struct hole hole, enum cue cue)
{
    if (cutter->under == COORDINATES_KEY) {
        hole.axis = cutter->coordinates.rank;
        return shape_append(&cutter->coordinates, token_count(token), cutter->error) &&
               add_hole(cutter, hole, COORDINATE);
    }
    return (cue != IDLE_NUMBER_KEY && cue != RANK_KEY) ||
           add_hole(cutter, hole, cue == RANK_KEY ? RANK : ANY_INTEGER);
}

static bool cut_text(struct cutter *cutter, const struct token *token, struct hole hole)
{
    if (cutter->under == GROUP_NAMES_KEY) {
        cutter->top.hole = cutter->stencil->holes.count + 1;
        return add_hole(cutter, hole, ANY_TEXT);
    }
    for (size_t i = 0; i < COUNT_OF(cues); i++)
        cutter->top.cue = is_spelled(token->payload, cues[i].text) ? cues[i].cue : cutter->top.cue;
    return cutter->under == NO_CUE && (!is_device(token->payload) || add_hole(cutter, hole, ANY_TEXT));
}

/* A hole must not change any value but its own, and coordinates must come from holes. */
static bool cut_fetch(struct cutter *cutter, uint64_t index, bool is_whole_value)
{
    if (index >= cutter->memo.count)
        return false;
    struct note note = cutter->memo.items[index];
    bool is_alike = note.under == cutter->under;
    if (!is_alike && (note.under == COORDINATES_KEY || cutter->under == COORDINATES_KEY))
        return false;
    if (!is_alike && note.under == GROUP_NAMES_KEY) {
        if (!note.hole)
            return false;
        cutter->stencil->holes.items[note.hole - 1].kind = RIGID;
    }
    cutter->top = note;
    cutter->under = is_whole_value ? NO_CUE : cutter->under;
    return true;
}

static bool close_value(struct cutter *cutter)
{
    struct shape *known = &cutter->stencil->coordinates;
    bool are_coordinates = cutter->under == COORDINATES_KEY;
    cutter->under = NO_CUE;
    if (are_coordinates && !known->rank)
        *known = cutter->coordinates;
    return !are_coordinates || shape_equals(known, &cutter->coordinates);
}

static bool cut_token(struct cutter *cutter, const struct token *token, struct hole hole)
{
    if (token->opcode == BINPUT || token->opcode == LONG_BINPUT)
        return token->operand == cutter->memo.count &&
               vector_push(cutter->arena, &cutter->memo, cutter->top, cutter->error);
    enum cue cue = cutter->top.cue;
    bool opens_value = cue == COORDINATES_KEY || cue == GROUP_NAMES_KEY;
    if (opens_value) {
        cutter->under = cue;
        cutter->coordinates.rank = 0;
    }
    cutter->top = (struct note){ .under = cutter->under };
    if (token_is_integer(token))
        return cut_integer(cutter, token, hole, cue);
    if (token_is_text(token))
        return cut_text(cutter, token, hole);
    switch (token->opcode) {
    case BINGET:
    case LONG_BINGET:
        return cut_fetch(cutter, token->operand, opens_value);
    case MARK:
    case EMPTY_LIST:
        return true;
    case TUPLE:
    case TUPLE1:
    case TUPLE2:
    case TUPLE3:
    case APPEND:
    case APPENDS:
        return close_value(cutter);
    default:
        return cutter->under == NO_CUE && token->opcode != MEMOIZE;
    }
}

static bool load_pickle(const struct file *file, zip_member_list *members, struct cursor *pickle,
                        struct arena *arena, struct error *error)
{
    return zip_list(&(struct blob){ .file = file, .size = file->size }, members, arena, error) &&
           members->count && text_equals(strchr(members->items[0].name, '/'), "/data.pkl") &&
           zip_load(members->items, file, pickle, arena, error);
}

bool stencil_cut(struct stencil *stencil, const struct file *file, struct arena *arena, struct error *error)
{
    struct cutter cutter = { .stencil = stencil, .arena = arena, .error = error };
    *stencil = (struct stencil){ 0 };
    if (!load_pickle(file, &stencil->members, &stencil->pickle, arena, error))
        return false;
    struct cursor in = stencil->pickle;
    for (struct token token = { 0 }; token.opcode != STOP;) {
        size_t start = stencil->pickle.left - in.left;
        if (!token_take(&in, &token, error) ||
            !cut_token(&cutter, &token,
                       (struct hole){ .start = start, .end = stencil->pickle.left - in.left }))
            return false;
    }
    return stencil->coordinates.rank > 0;
}

/* Every mesh must give the same number. */
static bool fill_in(uint64_t *known, const struct token *token)
{
    uint64_t number = (uint64_t)token_count(token);
    *known = *known == UINT64_MAX ? number : *known;
    return number < MAX_RANKS && *known == number;
}

static bool fits_hole(const struct hole *hole, const struct token *token, struct imprint *imprint,
                      uint64_t *rank)
{
    if (hole->kind == RANK || hole->kind == COORDINATE)
        return fill_in(hole->kind == RANK ? rank : &imprint->coordinates.dims[hole->axis], token);
    return hole->kind == ANY_TEXT ? token_is_text(token) : token_is_integer(token);
}

static bool take_same(struct cursor *in, const uint8_t *bytes, size_t size, struct error *error)
{
    const uint8_t *taken = cursor_take(in, size, error);
    return taken && memcmp(taken, bytes, size) == 0;
}

static bool match_pickle(const struct stencil *stencil, struct cursor in, struct imprint *imprint,
                         struct error *error)
{
    uint64_t rank = UINT64_MAX;
    size_t done = 0;
    imprint->coordinates.rank = stencil->coordinates.rank;
    memset(imprint->coordinates.dims, 0xFF, sizeof imprint->coordinates.dims);
    vector_each (hole, &stencil->holes) {
        struct token token;
        if (hole->kind == RIGID)
            continue;
        if (!take_same(&in, stencil->pickle.next + done, hole->start - done, error) ||
            !token_take(&in, &token, error) || !fits_hole(hole, &token, imprint, &rank))
            return false;
        done = hole->end;
    }
    imprint->rank = (int64_t)rank;
    return take_same(&in, stencil->pickle.next + done, stencil->pickle.left - done, error);
}

/* A checksum of 0 stands for a storage that was skipped, and the size of `byteorder` tells the order. */
static bool match_members(const zip_member_list *ours, const zip_member_list *theirs)
{
    size_t folder_size = strcspn(theirs->items[0].name, "/");
    for (size_t i = 0; i < ours->count && ours->count == theirs->count; i++) {
        const struct zip_member *our = &ours->items[i], *their = &theirs->items[i];
        if (strncmp(their->name, theirs->items[0].name, folder_size) != 0 ||
            !text_equals(strchr(our->name, '/'), their->name + folder_size) ||
            (i && our->size != their->size) || !our->crc != !their->crc)
            return false;
    }
    return ours->count == theirs->count;
}

bool stencil_match(const struct stencil *stencil, const struct file *file, struct imprint *imprint,
                   struct arena *arena, struct error *error)
{
    struct cursor pickle;
    *imprint = (struct imprint){ .file = file };
    return load_pickle(file, &imprint->members, &pickle, arena, error) &&
           match_members(&stencil->members, &imprint->members) &&
           match_pickle(stencil, pickle, imprint, error);
}

static int compare_offsets(const void *a, const void *b)
{
    uint64_t x = ((const struct zip_member *)a)->header_offset,
             y = ((const struct zip_member *)b)->header_offset;
    return (x > y) - (x < y);
}

size_t stencil_find_member(const struct stencil *stencil, const struct blob *storage)
{
    const zip_member_list *members = &stencil->members;
    const struct zip_member *member =
        bsearch(&(struct zip_member){ .header_offset = storage->offset }, members->items, members->count,
                sizeof *member, compare_offsets);
    return member ? (size_t)(member - members->items) : members->count;
}
