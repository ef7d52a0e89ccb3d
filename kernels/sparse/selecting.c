/* Gives the selecting loops chunks of any length. */
#include "kernels/sparse/chunk.h"
#include "kernels/sparse/moments.h"
#include "kernels/sparse/numbers.h"
#include "kernels/sparse/variant.h"

/* The scalar words give the same bits, so they finish what is less than a word. */
float chunk_read(struct sparse_chunk *chunk, const struct sparse_source *source, float *x,
                 struct peaks *peaks, float *flush) {
    const size_t body = chunk->count - chunk->count % WORD;
    vi most = (vi)loops_for(chunk->isa)->correct(source, body, x, peaks, flush, chunk->ahead);
    if (flush)
        memcpy(flush + body, x + body, (CHUNK_ELEMENTS - body) * sizeof *x);
    for (size_t i = body; i < chunk->count; i++) {
        x[i] = canonical(load_corrected(source->gradient.dtype, source, i));
        most = vi_max(most, magnitude_of(x[i]));
    }
    chunk->x = x;
    chunk->peaks = body == chunk->count ? peaks : NULL;
    return v_from_bits(most);
}

bool sparse_correct(enum isa isa, const struct sparse_source *source, size_t count, float *x) {
    struct peaks peaks;
    struct ahead ahead = ahead_of(source);
    struct sparse_chunk chunk = {.isa = isa, .count = count, .ahead = &ahead};
    about_to_read(&ahead, count);
    return is_finite(chunk_read(&chunk, source, x, &peaks, NULL));
}

struct sparse_moments sparse_moments(enum isa isa, const float *x, size_t count) {
    struct floats spare;
    float sums[WORD], squares[WORD];
    loops_for(isa)->moments(padded(x, count, &spare), whole_words(count), sums, squares);
    return moments_of_lanes(sums, squares, x, count);
}

void chunk_select_above(struct sparse_chunk chunk, float threshold, struct sparse_mask *mask) {
    if (limit_of(threshold) < 0) { /* which would keep the padding too */
        *mask = (struct sparse_mask){.kept = (uint32_t)chunk.count};
        set_bits(mask->words, 0, chunk.count);
        return;
    }
    struct floats spare;
    loops_for(chunk.isa)->above(padded_chunk(chunk, &spare), limit_of(threshold), mask);
}

void chunk_select_nonzero(struct sparse_chunk chunk, struct sparse_mask *mask) {
    struct floats spare;
    loops_for(chunk.isa)->nonzero(padded_chunk(chunk, &spare), mask);
}

void chunk_select_top(struct sparse_chunk chunk, size_t k, struct sparse_mask *mask) {
    struct floats spare;
    loops_for(chunk.isa)->top(padded_chunk(chunk, &spare), k, mask);
}

void sparse_select_above(enum isa isa, const float *x, size_t count, float threshold,
                         struct sparse_mask *mask) {
    chunk_select_above(LONE_CHUNK(isa, x, count), threshold, mask);
}

void sparse_split(enum isa isa, const float *x, const struct sparse_mask *mask, size_t count,
                  float *kept, float *left) {
    const size_t body = count - count % WORD;
    loops_for(isa)->split(x, mask->words, body, kept, left);
    for (size_t i = body; i < count; i++) {
        const bool in = mask->words[i / WORD] >> i % WORD & 1;
        const float value = x[i];
        if (kept)
            kept[i] = in ? value : 0;
        if (left)
            left[i] = in ? 0 : value;
    }
}
