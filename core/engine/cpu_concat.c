#include "engine/cpu.h"

#include "catalog/pieces.h"

#include <string.h>

struct joining {
    char *out;
    struct error *error;
};

/* A part's runs in consecutive rows are consecutive in the part, so one read fetches many. */
HOLDS_BLOCK static bool scatter_piece(const struct concat_piece *piece, char *out, struct error *error)
{
    CPU_BLOCK(block);
    size_t size = dtype_size(piece->part->dtype), run_bytes = piece->width * size,
           row_bytes = piece->pitch * size;
    bool is_direct = run_bytes >= DIRECT_RUN_BYTES;
    for (uint64_t done = 0, step; done < piece->rows; done += step) {
        step = is_direct ? 1 : min_u64(piece->rows - done, sizeof block / run_bytes);
        if (!cpu_read(piece->part, piece->first + done * piece->width, step * piece->width,
                      is_direct ? out + done * row_bytes : block, error))
            return false;
        for (uint64_t i = 0; !is_direct && i < step; i++)
            memcpy(out + (done + i) * row_bytes, block + i * run_bytes, run_bytes);
    }
    return true;
}

static bool read_piece(void *context, const struct concat_piece *piece)
{
    const struct joining *joining = context;
    char *out = joining->out + piece->at * dtype_size(piece->part->dtype);
    return piece->rows > 1
               ? scatter_piece(piece, out, joining->error)
               : cpu_read(piece->part, piece->first, piece->rows * piece->width, out, joining->error);
}

bool cpu_read_concat(const struct array *array, uint64_t first, uint64_t count, void *out,
                     struct error *error)
{
    return concat_visit(array, first, count, read_piece, &(struct joining){ out, error });
}
