/* Gives the selecting loops chunks of any length. */
#include "kernels/sparse/moments.h"
#include "kernels/sparse/numbers.h"
#include "kernels/sparse/variant.h"

/* The scalar words give the same bits, so they finish what is less than a word. */
bool sparse_correct(enum isa isa, const struct sparse_source *source, size_t count, float *x) {
    const size_t body = count - count % WORD;
    bool finite = loops_for(isa)->correct(source, body, x);
    for (size_t i = body; i < count; i++) {
        x[i] = canonical(load_corrected(source->gradient.dtype, source, i));
        finite &= is_finite(x[i]);
    }
    return finite;
}

struct sparse_moments sparse_moments(enum isa isa, const float *x, size_t count) {
    struct floats spare;
    float sums[WORD], squares[WORD];
    loops_for(isa)->moments(padded(x, count, &spare), whole_words(count), sums, squares);
    return moments_of_lanes(sums, squares, x, count);
}

void sparse_select_above(enum isa isa, const float *x, size_t count, float threshold,
                         struct sparse_mask *mask) {
    if (limit_of(threshold) < 0) { /* which would keep the padding too */
        *mask = (struct sparse_mask){.kept = (uint32_t)count};
        set_bits(mask->words, 0, count);
        return;
    }
    struct floats spare;
    loops_for(isa)->above(padded(x, count, &spare), whole_words(count), limit_of(threshold), mask);
}

void sparse_select_nonzero(enum isa isa, const float *x, size_t count, struct sparse_mask *mask) {
    struct floats spare;
    loops_for(isa)->nonzero(padded(x, count, &spare), whole_words(count), mask);
}

void sparse_select_top(enum isa isa, const float *x, size_t count, size_t k,
                       struct sparse_mask *mask) {
    struct floats spare;
    loops_for(isa)->top(padded(x, count, &spare), whole_words(count), k, mask);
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
