/* Folds. A run is cut into bands of rows, whose base weights are fetched in one read. A band is then crossed
 * panel by panel, a tile at a time: widen, update, round. A tile stays in the first-level cache. */
#include "engine/cpu.h"

#include "engine/fold_kernels.h"
#include "engine/fold_operands.h"

#include <stdlib.h>

enum {
    BAND_ELEMENTS = 512 << 10,
    BAND_FACTOR_FLOATS = 256 << 10,
    TILE_STRIDE = FOLD_MOST_PANEL_COLUMNS + 16, /* so that its rows fall in different cache sets */
};

struct band {
    const struct array *array;
    uint64_t first, end; /* the elements, which may start and end inside a row */
    const char *base;
    char *out;
    struct factor_block left;
    float (*tile)[TILE_STRIDE];
    struct error *error;
};

struct panel {
    uint64_t column, columns;
    const float *values;
};

/* What a band has of one row within one panel. */
struct segment {
    uint64_t in_band, in_panel, count;
};

static struct segment find_segment(const struct band *band, const struct panel *panel, uint64_t row)
{
    uint64_t start = row * band->array->fold->columns + panel->column;
    uint64_t first = max_u64(start, band->first), end = min_u64(start + panel->columns, band->end);
    return first < end ? (struct segment){ first - band->first, first - start, end - first }
                       : (struct segment){ 0 };
}

static bool store_segment(const struct band *band, const struct segment *segment, float *sums)
{
    const struct array *array = band->array;
    uint64_t element = band->first + segment->in_band, columns = array->fold->columns;
    return (!array->fold->update.magnitudes ||
            fold_apply_gains(array->fold, element / columns, element % columns, segment->count, sums,
                             band->error)) &&
           cpu_convert(band->out + segment->in_band * dtype_size(array->dtype), array->dtype, sums, DTYPE_F32,
                       segment->count, band->error);
}

static void update_tile(const struct band *band, const struct panel *panel, uint64_t row, uint64_t low,
                        uint64_t high)
{
    const struct fold *fold = band->array->fold;
    low -= low % FOLD_STRIP_COLUMNS;
    fold_best_kernel()->run(&(struct fold_tile){
        .weights = band->tile[0] + low,
        .weights_stride = TILE_STRIDE,
        .left = band->left.values + (row - band->first / fold->columns) * band->left.index_stride,
        .left_row_stride = band->left.index_stride,
        .left_rank_stride = band->left.rank_stride,
        .right = panel->values + low * fold->rank,
        .strips = divide_up(high - low, FOLD_STRIP_COLUMNS),
        .rank = fold->rank,
        .scale = fold->update.scale });
}

static bool fold_tile(const struct band *band, const struct panel *panel, uint64_t row)
{
    enum dtype base_dtype = band->array->fold->base->dtype;
    struct segment segments[FOLD_TILE_ROWS];
    uint64_t low = panel->columns, high = 0;
    for (size_t i = 0; i < FOLD_TILE_ROWS; i++) {
        struct segment segment = segments[i] = find_segment(band, panel, row + i);
        if (!segment.count)
            continue;
        low = min_u64(low, segment.in_panel);
        high = max_u64(high, segment.in_panel + segment.count);
        if (!cpu_convert(band->tile[i] + segment.in_panel, DTYPE_F32,
                         band->base + segment.in_band * dtype_size(base_dtype), base_dtype, segment.count,
                         band->error))
            return false;
    }
    if (high)
        update_tile(band, panel, row, low, high);
    for (size_t i = 0; i < FOLD_TILE_ROWS; i++)
        if (segments[i].count && !store_segment(band, &segments[i], band->tile[i] + segments[i].in_panel))
            return false;
    return true;
}

static bool fold_panel(const struct band *band, uint64_t index, uint64_t first_row, uint64_t end_row)
{
    const struct fold *fold = band->array->fold;
    uint64_t width = fold_panel_columns(fold);
    struct panel panel = { index * width, min_u64(width, fold->columns - index * width), NULL };
    if (end_row - first_row <= 2 && !find_segment(band, &panel, first_row).count &&
        !find_segment(band, &panel, end_row - 1).count)
        return true;
    CLEANUP(memo_release) const float *values = fold_acquire_panel(fold, index, band->error);
    if (!(panel.values = values))
        return false;
    for (uint64_t row = first_row; row < end_row; row += FOLD_TILE_ROWS)
        if (!fold_tile(band, &panel, row))
            return false;
    return true;
}

/* `base` has room for the band's base weights. */
HOLDS_BLOCK static bool fold_band(const struct array *array, uint64_t first, uint64_t count, char *base,
                                  char *out, struct error *error)
{
    _Alignas(64) float tile[FOLD_TILE_ROWS][TILE_STRIDE] = { 0 };
    const struct fold *fold = array->fold;
    uint64_t first_row = first / fold->columns, end_row = divide_up(first + count, fold->columns);
    CLEANUP(factor_block_free) struct factor_block left = { 0 };
    if (!fold_read_left(fold, first_row, end_row - first_row, &left, error) ||
        !cpu_read(fold->base, first, count, base, error))
        return false;
    struct band band = { array, first, first + count, base, out, left, tile, error };
    for (uint64_t index = 0; index < divide_up(fold->columns, fold_panel_columns(fold)); index++)
        if (!fold_panel(&band, index, first_row, end_row))
            return false;
    return true;
}

bool cpu_read_fold(const struct array *array, uint64_t first, uint64_t count, void *out, struct error *error)
{
    const struct fold *fold = array->fold;
    size_t size = dtype_size(array->dtype), base_size = dtype_size(fold->base->dtype);
    uint64_t most =
        min_u64(BAND_ELEMENTS, BAND_FACTOR_FLOATS / fold->rank * min_u64(fold->columns, BAND_ELEMENTS));
    /* Where the elements are of one size, each is replaced where it lies. */
    char *buffer = size == base_size ? NULL : malloc(min_u64(count, most) * base_size);
    bool is_good = buffer || size == base_size || error_no_memory(error);
    for (uint64_t done = 0; is_good && done < count; done += most) {
        char *band_out = (char *)out + done * size;
        is_good = fold_band(array, first + done, min_u64(count - done, most), buffer ? buffer : band_out,
                            band_out, error);
    }
    free(buffer);
    /* Most readers go forward, so the end of a tensor is the last that they want of it. */
    if (first + count == array->count)
        fold_retire_panels(fold);
    return is_good;
}
