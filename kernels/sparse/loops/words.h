/* What the loops have in common. They go through a chunk by the words of its mask. */
#pragma once

#include "kernels/sparse/numbers.h"
#include "kernels/sparse/variant.h"

#define LOOP static __attribute__((unused))

/* Calls `function` with `dtype` as a constant first argument. */
#define WITH_DTYPE(dtype, function, ...)                                                           \
    ((dtype) == DTYPE_F32    ? function(DTYPE_F32, __VA_ARGS__)                                    \
     : (dtype) == DTYPE_BF16 ? function(DTYPE_BF16, __VA_ARGS__)                                   \
                             : function(DTYPE_F16, __VA_ARGS__))

/* `v` is the first lane of each vector of a word. Scalar code would only grow from unrolling. */
enum { WORD_UNROLL = VEC_WIDTH > 1 ? WORD / VEC_WIDTH : 1 };
/* NOLINTNEXTLINE(bugprone-macro-parentheses): it declares `v` */
#define ACROSS_WORD(v) VEC_UNROLL(WORD_UNROLL) for (unsigned v = 0; (v) < WORD; (v) += VEC_WIDTH)

VEC_INLINE unsigned lanes_at(uint64_t word, unsigned v) {
    return (unsigned)(word >> v) & ((1U << VEC_WIDTH) - 1);
}

/* Lane by lane, a word's greatest magnitude. */
VEC_INLINE vi most_of_word(const float *x) {
    vi most = vi_set(0);
    ACROSS_WORD(v) most = vi_max(most, magnitude_of(v_load(x + v)));
    return most;
}

VEC_INLINE vi peak_of_word(struct sparse_chunk chunk, size_t w) {
    if (chunk.peaks)
        return v_bits(v_load(chunk.peaks->at + w * VEC_WIDTH));
    return most_of_word(chunk.x + w * WORD);
}

/* For decoding. Asks for a word's elements some way ahead. A chunk's last ones reach into the next.
 */
VEC_INLINE void fetch_ahead(const void *array, size_t i, size_t element_size) {
    enum { AHEAD_BYTES = 2048, LINE = 64 };
    for (size_t line = 0; array && line < WORD * element_size; line += LINE)
        __builtin_prefetch((const char *)array + i * element_size + AHEAD_BYTES + line);
}
