/* Selecting whole blocks by their norms, in the order that tiles.h gives. */
#include "kernels/sparse/tiles.h"
#include "kernels/sparse/variant.h"

static uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }

uint64_t sparse_block_count(const struct sparse_blocks *blocks) {
    return tile_count(tiling_of(blocks));
}

/* The squares of `width` columns from `column` on, each summed down the tiles that start at `top`.
 */
static void sum_columns(enum isa isa, const struct sparse_source *source, struct tiling tiling,
                        uint64_t top, uint64_t column, size_t width, struct floats *sums) {
    struct floats x;
    pad_with_zeros(&x, width);
    memset(sums->at, 0, whole_words(width) * sizeof(float));
    for (uint64_t row = top; row < tile_end(tiling, top, tiling.rows); row++) {
        const struct sparse_source at = sparse_source_at(source, row * tiling.columns + column);
        sparse_correct(isa, &at, width, x.at);
        loops_for(isa)->add_squares(x.at, whole_words(width), sums->at);
    }
}

static void add_to_lanes(const float *restrict sums, size_t count, double *restrict lanes) {
    size_t i = 0;
    for (; i + NORM_LANES <= count; i += NORM_LANES)
        for (size_t lane = 0; lane < NORM_LANES; lane++)
            lanes[lane] += sums[i + lane];
    for (size_t lane = 0; lane < NORM_LANES; lane++)
        lanes[lane] += i + lane < count ? sums[i + lane] : 0;
}

static double fold(double *lanes) {
    for (size_t half = NORM_LANES / 2; half > 0; half /= 2)
        for (size_t lane = 0; lane < half; lane++)
            lanes[lane] += lanes[lane + half];
    return lanes[0];
}

/* Marks blocks that lie side by side. Rows are read in strips of as many whole blocks as fit a
 * chunk, so memory is read in long runs however small the blocks are. */
static void mark_band(enum isa isa, const struct sparse_source *source, struct tiling tiling,
                      float threshold, uint64_t begin, uint64_t end, uint8_t *flags) {
    const uint64_t top = begin / tiling.across * tiling.size;
    uint64_t column = begin % tiling.across * tiling.size;
    const uint64_t last = least(column + (end - begin) * tiling.size, tiling.columns);
    const uint64_t strip_width =
        tiling.size < CHUNK_ELEMENTS ? CHUNK_ELEMENTS / tiling.size * tiling.size : CHUNK_ELEMENTS;
    struct floats sums;
    uint64_t strip = column, strip_end = column;
    for (uint64_t block = begin; block < end; block++) {
        const uint64_t block_end = tile_end(tiling, column, tiling.columns);
        double lanes[NORM_LANES] = {0};
        while (column < block_end) {
            if (column == strip_end) {
                strip = column;
                strip_end =
                    least(strip + strip_width, tiling.size > strip_width ? block_end : last);
                sum_columns(isa, source, tiling, top, strip, strip_end - strip, &sums);
            }
            const uint64_t stop = least(block_end, strip_end);
            add_to_lanes(sums.at + (column - strip), stop - column, lanes);
            column = stop;
        }
        const unsigned others = block % 8 ? flags[block / 8] : 0;
        flags[block / 8] =
            (uint8_t)(others | (unsigned)norm_passes(fold(lanes), threshold) << block % 8);
    }
}

void sparse_mark_blocks(enum isa isa, const struct sparse_source *source,
                        const struct sparse_blocks *blocks, float threshold, uint64_t begin,
                        uint64_t end, uint8_t *flags) {
    const struct tiling tiling = tiling_of(blocks);
    while (begin < end) {
        const uint64_t stop = least(end, (begin / tiling.across + 1) * tiling.across);
        mark_band(isa, source, tiling, threshold, begin, stop, flags);
        begin = stop;
    }
}

void sparse_select_blocks(const struct sparse_blocks *blocks, const uint8_t *flags, uint64_t first,
                          size_t count, struct sparse_mask *mask) {
    const struct tiling tiling = tiling_of(blocks);
    *mask = (struct sparse_mask){0};
    for (size_t i = 0; tiling.columns && i < count;) {
        const uint64_t row = (first + i) / tiling.columns, column = (first + i) % tiling.columns;
        const size_t row_end = least(count, i + tiling.columns - column);
        uint64_t block = row / tiling.size * tiling.across + column / tiling.size;
        for (uint64_t length = tiling.size - column % tiling.size; i < row_end; block++) {
            const size_t stop = least(row_end, i + length);
            if (flags[block / 8] >> block % 8 & 1) {
                set_bits(mask->words, i, stop);
                mask->kept += (uint32_t)(stop - i);
            }
            i = stop;
            length = tiling.size;
        }
    }
}
