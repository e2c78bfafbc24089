#include "format/pytorch/dcp_records.h"

#include "container/pickle.h"
#include "container/pickle_token.h"
#include "io/advice.h"

enum { WINDOW_BYTES = 256 << 10, RECORD_BYTES = 4096, CACHED_SLOTS = 256 };

enum word { OTHER, CHUNK, INDEX, INFO, SIZE, OFFSETS, SIZES, FQN, HINT, OFFSET, PATH, LENGTH, WORD_COUNT };

static const char *const spellings[WORD_COUNT] = {
    NULL,
    "ChunkStorageMetadata",
    "MetadataIndex",
    "_StorageInfo",
    "Size",
    "offsets",
    "sizes",
    "fqn",
    "index",
    "offset",
    "relative_path",
    "length",
};

/* What is known of a value that stays in the pickle. */
struct atom {
    const char *text; /* NULL unless it is text */
    enum word word;
};

struct slot {
    uint64_t index; /* in the file's memo; in that of the rest, it is the slot's position */
    struct atom atom;
};

struct skimmer {
    const struct file *file;
    struct shape_pool *shapes;
    struct arena *arena, scratch;
    struct error *error;
    uint8_t *is_fetched; /* a bit for each index of the file's memo */
    bool has_skimmed_too_much, has_failed;

    struct cursor in; /* a window on the file */
    uint64_t window_end, memo_count;
    uint8_t *window;
    VECTOR(struct slot) slots;
    const struct slot *cache[CACHED_SLOTS];
    struct atom top;
    struct map texts;
    struct record_run run;
    struct dcp_records *records;
    VECTOR(uint8_t) rest;
};

const struct shape *shape_pool_add(struct shape_pool *pool, const struct shape *shape, struct error *error)
{
    char key[MAX_DIMENSIONS * 12];
    size_t size = 0;
    for (unsigned d = 0; d < shape->rank; d++, key[size++] = ',')
        for (uint64_t rest = shape->dims[d]; rest; rest >>= 6)
            key[size++] = (char)(0x40 | (rest & 0x3F));
    const struct shape *known = map_get_prefix(&pool->by_dimensions, key, size);
    if (known)
        return known;
    const char *kept = arena_string(pool->arena, key, size, error);
    known = kept ? arena_copy(pool->arena, shape, sizeof *shape, error) : NULL;
    return known && map_put(&pool->by_dimensions, pool->arena, kept, known, error) ? known : NULL;
}

/* Gives NULL for what is no text, or after a failure. */
static const char *keep_text(struct skimmer *skimmer, struct cursor bytes)
{
    if (memchr(bytes.next, 0, bytes.left))
        return NULL;
    const char *text = map_get_prefix(&skimmer->texts, (const char *)bytes.next, bytes.left);
    if (!text)
        skimmer->has_failed |=
            !(text = arena_string(skimmer->arena, bytes.next, bytes.left, skimmer->error)) ||
            !map_put(&skimmer->texts, &skimmer->scratch, text, text, skimmer->error);
    return text;
}

static const struct slot *search_slots(struct skimmer *skimmer, uint64_t index)
{
    if (index >= skimmer->memo_count)
        return NULL;
    skimmer->is_fetched[index / 8] |= (uint8_t)(1U << index % 8);
    size_t low = 0, high = skimmer->slots.count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (skimmer->slots.items[middle].index == index)
            return &skimmer->slots.items[middle];
        if (skimmer->slots.items[middle].index < index)
            low = middle + 1;
        else
            high = middle;
    }
    skimmer->has_skimmed_too_much = true;
    return NULL;
}

/* Reads a record on trial. Each step fails, without an error, on anything but the usual opcodes. */
struct trial {
    struct skimmer *skimmer;
    struct cursor in;
    uint64_t memo_count;
};

/* The next opcode that builds something, or STOP. A value that is fetched later has to stay. */
static inline enum opcode peek(struct trial *trial)
{
    enum { FRAME_BYTES = 9 };
    while (trial->in.left > FRAME_BYTES) {
        enum opcode opcode = *trial->in.next;
        uint64_t index = trial->memo_count;
        if (opcode != FRAME && (opcode != MEMOIZE || trial->skimmer->is_fetched[index / 8] >> index % 8 & 1))
            return opcode;
        trial->memo_count += opcode == MEMOIZE;
        cursor_take(&trial->in, opcode == FRAME ? FRAME_BYTES : 1, trial->skimmer->error);
    }
    return STOP;
}

static inline bool take(struct trial *trial, enum opcode opcode)
{
    return peek(trial) == opcode && cursor_take(&trial->in, 1, trial->skimmer->error);
}

static inline bool take_with(struct trial *trial, enum opcode opcode, uint64_t *operand)
{
    return take(trial, opcode) &&
           cursor_integer(&trial->in, operand_width[opcode], operand, trial->skimmer->error);
}

static inline struct atom take_atom(struct trial *trial)
{
    uint64_t index;
    if (!take_with(trial, BINGET, &index) && !take_with(trial, LONG_BINGET, &index))
        return (struct atom){ 0 };
    const struct slot **cached = &trial->skimmer->cache[index % CACHED_SLOTS];
    if (!*cached || (*cached)->index != index)
        *cached = search_slots(trial->skimmer, index);
    return *cached ? (*cached)->atom : (struct atom){ 0 };
}

static inline bool take_count(struct trial *trial, uint64_t *count)
{
    struct token token;
    if (take_with(trial, BININT1, count) || take_with(trial, BININT2, count))
        return true;
    if (take_with(trial, BININT, count))
        return *count <= INT32_MAX;
    return peek(trial) == LONG1 && token_take(&trial->in, &token, trial->skimmer->error) &&
           (*count = (uint64_t)token_count(&token)) <= MAX_ELEMENTS;
}

static inline const struct shape *take_shape(struct trial *trial)
{
    struct shape shape = { 0 };
    if (take_atom(trial).word != SIZE)
        return NULL;
    bool is_marked = take(trial, MARK);
    for (enum opcode next;
         (next = peek(trial)) == BININT1 || next == BININT2 || next == BININT || next == LONG1;)
        if (shape.rank == MAX_DIMENSIONS || !take_count(trial, &shape.dims[shape.rank++]))
            return NULL;
    enum opcode end = is_marked ? TUPLE : shape.rank ? TUPLE1 + shape.rank - 1 : EMPTY_TUPLE;
    if ((!is_marked && shape.rank > 3) || !take(trial, end) || !take(trial, TUPLE1) || !take(trial, REDUCE))
        return NULL;
    const struct shape *kept = shape_pool_add(trial->skimmer->shapes, &shape, trial->skimmer->error);
    trial->skimmer->has_failed |= !kept;
    return kept;
}

static inline const char *take_text(struct trial *trial)
{
    struct token token;
    if (peek(trial) != SHORT_BINUNICODE)
        return take_atom(trial).text;
    return token_take(&trial->in, &token, trial->skimmer->error) ? keep_text(trial->skimmer, token.payload)
                                                                 : NULL;
}

static inline bool take_start(struct trial *trial, enum word first_key)
{
    return take(trial, EMPTY_TUPLE) && take(trial, NEWOBJ) && take(trial, EMPTY_DICT) && take(trial, MARK) &&
           take_atom(trial).word == first_key;
}

static inline bool take_end(struct trial *trial)
{
    return take(trial, SETITEMS) && take(trial, BUILD);
}

static inline bool take_chunk(struct trial *trial, struct chunk_record *chunk)
{
    return take_start(trial, OFFSETS) && (chunk->corner = take_shape(trial)) &&
           take_atom(trial).word == SIZES && (chunk->sizes = take_shape(trial)) && take_end(trial);
}

/* A file's name is spelled out only once, and fetched from then on. */
static inline bool take_place(struct trial *trial, struct place_record *place)
{
    uint64_t hint;
    if (!take_start(trial, FQN) || !(place->key = take_text(trial)) || take_atom(trial).word != HINT ||
        !(take(trial, NONE) || take_count(trial, &hint)) ||
        (peek(trial) != SETITEMS &&
         (take_atom(trial).word != OFFSET || !(place->corner = take_shape(trial)))))
        return false;
    return take_end(trial) && take_atom(trial).word == INFO && take_start(trial, PATH) &&
           (place->file_name = take_atom(trial).text) && take_atom(trial).word == OFFSET &&
           take_count(trial, &place->offset) && take_atom(trial).word == LENGTH &&
           take_count(trial, &place->length) && take_end(trial);
}

static uint8_t *make_room(struct skimmer *skimmer, size_t size)
{
    while (skimmer->rest.capacity - skimmer->rest.count < size)
        if (!vector_grow(&skimmer->scratch, &skimmer->rest.items, &skimmer->rest.capacity, 1, skimmer->error))
            return NULL;
    return skimmer->rest.items + (skimmer->rest.count += size) - size;
}

static bool emit(struct skimmer *skimmer, enum opcode opcode, uint64_t operand)
{
    uint8_t *out = make_room(skimmer, 1 + operand_width[opcode]);
    for (unsigned i = 0; out && i <= operand_width[opcode]; i++)
        out[i] = (uint8_t)(i ? operand >> 8 * (i - 1) : opcode);
    return out != NULL;
}

static bool end_run(struct skimmer *skimmer)
{
    struct record_run run = skimmer->run;
    struct arena *arena = skimmer->arena;
    struct error *error = skimmer->error;
    if (!run.chunks.count && !run.places.count)
        return true;
    skimmer->run.chunks.count = skimmer->run.places.count = 0;
    return (run.chunks.items =
                arena_copy(arena, run.chunks.items, run.chunks.count * sizeof *run.chunks.items, error)) &&
           (run.places.items =
                arena_copy(arena, run.places.items, run.places.count * sizeof *run.places.items, error)) &&
           emit(skimmer, BININT, skimmer->records->runs.count) &&
           (!run.places.count || emit(skimmer, NONE, 0)) &&
           vector_push(arena, &skimmer->records->runs, run, error);
}

static bool skim_record(struct skimmer *skimmer)
{
    struct trial trial = { skimmer, skimmer->in, skimmer->memo_count };
    struct record_run *run = &skimmer->run;
    struct chunk_record chunk;
    struct place_record place = { 0 };
    if (*trial.in.next != BINGET && *trial.in.next != LONG_BINGET)
        return false;
    enum word class = take_atom(&trial).word;
    if (class == CHUNK && !run->places.count && take_chunk(&trial, &chunk))
        skimmer->has_failed |= !vector_push(&skimmer->scratch, &run->chunks, chunk, skimmer->error);
    else if (class == INDEX && !run->chunks.count && take_place(&trial, &place))
        skimmer->has_failed |= !vector_push(&skimmer->scratch, &run->places, place, skimmer->error);
    else
        return false;
    skimmer->in = trial.in;
    skimmer->top = (struct atom){ 0 };
    skimmer->memo_count = trial.memo_count;
    return true;
}

static enum word find_word(const char *text, enum word first, enum word last)
{
    for (enum word word = first; text && word <= last; word++)
        if (strcmp(text, spellings[word]) == 0)
            return word;
    return OTHER;
}

/* Renumbers the memo, which has lost the records' entries. */
static bool copy_token(struct skimmer *skimmer, const struct token *token)
{
    if (token->opcode == MEMOIZE || token->opcode == BINPUT || token->opcode == LONG_BINPUT) {
        struct slot slot = { skimmer->memo_count++, skimmer->top };
        if (token->opcode != MEMOIZE && token->operand != slot.index)
            return error_set(skimmer->error, ERROR_CORRUPT,
                             "is not a valid pickle: its memo is out of order");
        return vector_push(&skimmer->scratch, &skimmer->slots, slot, skimmer->error) &&
               emit(skimmer, MEMOIZE, 0);
    }
    if (token->opcode == BINGET || token->opcode == LONG_BINGET) {
        const struct slot *slot = search_slots(skimmer, token->operand);
        skimmer->top = slot ? slot->atom : (struct atom){ 0 };
        return emit(skimmer, LONG_BINGET, slot ? (uint64_t)(slot - skimmer->slots.items) : UINT32_MAX);
    }
    const char *text = token->opcode == SHORT_BINUNICODE ? keep_text(skimmer, token->payload) : NULL;
    skimmer->top =
        (struct atom){ text, token->opcode == STACK_GLOBAL ? find_word(skimmer->top.text, CHUNK, SIZE)
                                                           : find_word(text, OFFSETS, LENGTH) };
    uint8_t *out =
        emit(skimmer, token->opcode, token->operand) ? make_room(skimmer, token->payload.left) : NULL;
    return out && memcpy(out, token->payload.next, token->payload.left);
}

static bool move_window(struct skimmer *skimmer, uint64_t size)
{
    uint64_t start = skimmer->window_end - skimmer->in.left;
    size = min_u64(size, skimmer->file->size - start);
    uint8_t *bytes =
        size > WINDOW_BYTES ? arena_array(&skimmer->scratch, 1, size, skimmer->error) : skimmer->window;
    skimmer->in = (struct cursor){ bytes, size };
    skimmer->window_end = start + size;
    file_prefetch_along(skimmer->file, 0, skimmer->file->size, start, size);
    return bytes && file_read(skimmer->file, start, size, bytes, skimmer->error);
}

static bool take_token(struct skimmer *skimmer, struct token *token)
{
    for (struct cursor in = skimmer->in;; in = skimmer->in) {
        if (token_take(&in, token, skimmer->error)) {
            skimmer->in = in;
            return true;
        }
        if (skimmer->window_end == skimmer->file->size ||
            !move_window(skimmer, max_u64(WINDOW_BYTES, 2 * skimmer->in.left)))
            return false;
    }
}

static bool skim(struct skimmer *skimmer)
{
    struct token token = { 0 };
    if (!(skimmer->window =
              arena_array(&skimmer->scratch, 1, min_u64(WINDOW_BYTES, skimmer->file->size), skimmer->error)))
        return false;
    while (token.opcode != STOP && !skimmer->has_failed) {
        if (skimmer->in.left < RECORD_BYTES && skimmer->window_end < skimmer->file->size &&
            !move_window(skimmer, WINDOW_BYTES))
            return false;
        if (skimmer->in.left && skim_record(skimmer))
            continue;
        if (skimmer->has_failed || !take_token(skimmer, &token))
            return false;
        if (token.opcode < MARK || (!skimmer->rest.count && token.opcode != PROTO))
            break; /* it is no pickle, and the parser will say so */
        if (token.opcode != FRAME && !(end_run(skimmer) && copy_token(skimmer, &token)))
            return false;
    }
    return !skimmer->has_failed && (token.opcode == STOP || emit(skimmer, token.opcode, 0));
}

static void skimmer_destroy(struct skimmer *skimmer)
{
    arena_destroy(&skimmer->scratch);
}

bool dcp_records_read(struct dcp_records *records, const struct file *file, struct shape_pool *shapes,
                      struct arena *arena, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    uint8_t *is_fetched = arena_array(&scratch, 1, file->size / 8 + 1, error);
    /* If a value that was skimmed off is fetched later, a second pass knows to leave it. */
    while (is_fetched) {
        CLEANUP(skimmer_destroy)
        struct skimmer skimmer = { .file = file,
                                   .shapes = shapes,
                                   .arena = arena,
                                   .error = error,
                                   .is_fetched = is_fetched,
                                   .records = records };
        *records = (struct dcp_records){ .file_size = file->size };
        if (!skim(&skimmer))
            return false;
        struct cursor rest = { skimmer.rest.items, skimmer.rest.count };
        if (!skimmer.has_skimmed_too_much)
            return (records->root = pickle_parse(&rest, NULL, NULL, arena, error)) != NULL;
    }
    return false;
}

const struct record_run *dcp_records_run(const struct dcp_records *records, const struct value *value)
{
    uint64_t number = (uint64_t)value_integer(value, -1);
    return number < records->runs.count ? &records->runs.items[number] : NULL;
}
