#include "io/decompress.h"

#include "base/shape.h"
#include "io/advice.h"

#include <stdlib.h>
#include <zstd.h>
#include <zstd_errors.h>

enum {
    DECODERS = 24,
    MAX_WINDOW_LOG = 24, /* twice what zstd's highest ordinary level uses */
    INPUT_BYTES = 128 << 10,
    SKIP_BYTES = 64 << 10,
};

struct decoder {
    struct zstd_frame frame; /* these three are under the pool's lock */
    uint64_t stops_at, last_used;
    bool is_busy;

    ZSTD_DCtx *context; /* the rest belongs to the thread that made the decoder busy */
    uint64_t position, consumed;
    bool has_ended;
    ZSTD_inBuffer input;
    char input_bytes[INPUT_BYTES];
};

struct zstd_pool {
    pthread_mutex_t lock;
    pthread_cond_t released;
    uint64_t clock;
    struct decoder decoders[DECODERS];
};

void zstd_pool_destroy(struct zstd_pool *pool)
{
    for (size_t i = 0; pool && i < DECODERS; i++)
        ZSTD_freeDCtx(pool->decoders[i].context);
    free(pool);
}

static struct zstd_pool *pool_of(struct file_set *set)
{
    pthread_mutex_lock(&set->lock);
    if (!set->decoders && (set->decoders = calloc(1, sizeof *set->decoders))) {
        pthread_mutex_init(&set->decoders->lock, NULL);
        pthread_cond_init(&set->decoders->released, NULL);
    }
    struct zstd_pool *pool = set->decoders;
    pthread_mutex_unlock(&set->lock);
    return pool;
}

static bool can_reach(const struct decoder *decoder, const struct zstd_frame *frame, uint64_t offset)
{
    return decoder->frame.file == frame->file && decoder->frame.offset == frame->offset &&
           decoder->stops_at <= offset;
}

/* Prefers the decoder that stops nearest before `offset`, even a busy one: waiting beats starting over. */
static struct decoder *choose(struct zstd_pool *pool, const struct zstd_frame *frame, uint64_t offset)
{
    struct decoder *nearest = NULL, *idlest = NULL;
    for (struct decoder *decoder = pool->decoders; decoder < pool->decoders + DECODERS; decoder++) {
        if (can_reach(decoder, frame, offset) && (!nearest || decoder->stops_at > nearest->stops_at))
            nearest = decoder;
        if (!decoder->is_busy && (!idlest || decoder->last_used < idlest->last_used))
            idlest = decoder;
    }
    return nearest ? nearest : idlest;
}

static bool restart(struct decoder *decoder, struct error *error)
{
    if (!decoder->context && !(decoder->context = ZSTD_createDCtx()))
        return error_no_memory(error);
    ZSTD_DCtx_reset(decoder->context, ZSTD_reset_session_only);
    ZSTD_DCtx_setParameter(decoder->context, ZSTD_d_windowLogMax, MAX_WINDOW_LOG);
    decoder->position = decoder->consumed = 0;
    decoder->has_ended = false;
    decoder->input = (ZSTD_inBuffer){ decoder->input_bytes, 0, 0 };
    return true;
}

/* Fills `output`, unless the frame ends first. */
static bool decode(struct decoder *decoder, const struct zstd_frame *frame, ZSTD_outBuffer *output,
                   struct error *error)
{
    while (output->pos < output->size && !decoder->has_ended) {
        if (decoder->input.pos == decoder->input.size) {
            size_t size = min_u64(INPUT_BYTES, frame->size - decoder->consumed);
            if (decoder->consumed) /* past the start, which may be all that is wanted */
                file_prefetch_along(frame->file, frame->offset + INPUT_BYTES, frame->offset + frame->size,
                                    frame->offset + decoder->consumed, size);
            if (!file_read(frame->file, frame->offset + decoder->consumed, size, decoder->input_bytes, error))
                return false;
            decoder->consumed += size;
            decoder->input = (ZSTD_inBuffer){ decoder->input_bytes, size, 0 };
        }
        size_t before = output->pos,
               result = ZSTD_decompressStream(decoder->context, output, &decoder->input);
        if (ZSTD_getErrorCode(result) == ZSTD_error_memory_allocation)
            return error_no_memory(error);
        if (ZSTD_isError(result))
            return error_set(error, ERROR_CORRUPT, "%s: the compressed item at byte %" PRIu64 ": %s",
                             frame->file->path, frame->offset, ZSTD_getErrorName(result));
        decoder->has_ended = result == 0 || (decoder->input.size == 0 && output->pos == before);
    }
    decoder->position += output->pos;
    return true;
}

static bool skip_to(struct decoder *decoder, const struct zstd_frame *frame, uint64_t offset,
                    struct error *error)
{
    char discarded[SKIP_BYTES];
    while (decoder->position < offset && !decoder->has_ended) {
        ZSTD_outBuffer output = { discarded, min_u64(sizeof discarded, offset - decoder->position), 0 };
        if (!decode(decoder, frame, &output, error))
            return false;
    }
    return true;
}

bool zstd_read(const struct zstd_frame *frame, uint64_t offset, size_t *size, void *out, struct error *error)
{
    struct zstd_pool *pool = pool_of(frame->file->set);
    if (!pool)
        return error_no_memory(error);

    struct decoder *decoder;
    pthread_mutex_lock(&pool->lock);
    while (!(decoder = choose(pool, frame, offset)) || decoder->is_busy)
        pthread_cond_wait(&pool->released, &pool->lock);
    bool continues = can_reach(decoder, frame, offset);
    decoder->is_busy = true;
    decoder->frame = *frame;
    decoder->stops_at = offset + *size;
    pthread_mutex_unlock(&pool->lock);

    ZSTD_outBuffer output = { out, *size, 0 };
    bool done = (continues || restart(decoder, error)) && skip_to(decoder, frame, offset, error) &&
                decode(decoder, frame, &output, error);
    *size = output.pos;

    pthread_mutex_lock(&pool->lock);
    decoder->is_busy = false;
    decoder->last_used = ++pool->clock;
    if (!done)
        decoder->frame.file = NULL;
    pthread_cond_broadcast(&pool->released);
    pthread_mutex_unlock(&pool->lock);
    return done;
}
