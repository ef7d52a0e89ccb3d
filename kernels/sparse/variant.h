/* What variant.c yields each time that it is compiled. Private to kernels/sparse/. */
#pragma once

#include <string.h>

#include "kernels/sparse/chunk.h"

/* The loops work on whole words of a mask, so each `count` here is a multiple of WORD. */
enum { WORD = 64, CHUNK_WORDS = CHUNK_ELEMENTS / WORD };

/* A chunk's worth of scratch. A loop may run over the end of what it lists or gathers by a word. */
struct floats {
    _Alignas(64) float at[CHUNK_ELEMENTS + WORD];
};
struct positions {
    uint16_t at[CHUNK_ELEMENTS + WORD];
};

struct sparse_variant {
    /* loops/select.h */
    int32_t (*correct)(const struct sparse_source *, size_t count, float *x, struct peaks *,
                       float *flush, struct ahead *);
    void (*flushed)(void);
    void (*moments)(const float *x, size_t count, float sums[WORD], float squares[WORD]);
    void (*add_squares)(const float *x, size_t count, float *sums);
    void (*above)(struct sparse_chunk, int32_t limit, struct sparse_mask *);
    void (*nonzero)(struct sparse_chunk, struct sparse_mask *);
    /* loops/top.h */
    void (*top)(struct sparse_chunk, size_t k, struct sparse_mask *);
    /* loops/move.h */
    void (*split)(const float *x, const uint64_t *words, size_t count, float *kept, float *left);
    unsigned (*count_runs)(const uint64_t *words, unsigned enough);
    void (*list)(const uint64_t *words, size_t count, struct positions *, struct ahead *);
    void (*compress)(const float *x, const uint64_t *words, size_t count, struct floats *kept);
    void (*expand)(const struct floats *kept, const uint64_t *words, size_t count,
                   const float *others, float *x);
    void (*add)(const float *x, const uint64_t *words, size_t count, float *sum);
    /* loops/values.h */
    void (*load)(enum dtype, const void *values, size_t count, float *x);
    void (*store)(enum dtype, const float *x, size_t count, void *values);
    bool (*pack)(struct sparse_chunk, enum sparse_values, void *out, float *left);
    void (*unpack_int8)(const void *in, size_t count, float *x);
};

extern const struct sparse_variant sparse_scalar, sparse_neon, sparse_avx2, sparse_avx512;

static inline const struct sparse_variant *loops_for(enum isa isa) {
#if defined(__x86_64__)
    if (isa != ISA_SCALAR)
        return isa == ISA_AVX512 ? &sparse_avx512 : &sparse_avx2;
#elif defined(__aarch64__)
    if (isa != ISA_SCALAR)
        return &sparse_neon;
#endif
    (void)isa;
    return &sparse_scalar;
}

static inline size_t whole_words(size_t count) { return (count + WORD - 1) / WORD * WORD; }

static inline void pad_with_zeros(struct floats *x, size_t count) {
    memset(x->at + count, 0, (whole_words(count) - count) * sizeof(float));
}

/* `x` if it is whole words, or else a copy in `spare` that zeros make so. */
static inline const float *padded(const float *x, size_t count, struct floats *spare) {
    if (count % WORD == 0)
        return x;
    memmove(spare->at, x, count * sizeof *x);
    pad_with_zeros(spare, count);
    return spare->at;
}

static inline struct sparse_chunk padded_chunk(struct sparse_chunk chunk, struct floats *spare) {
    chunk.x = padded(chunk.x, chunk.count, spare);
    chunk.count = whole_words(chunk.count);
    return chunk;
}

/* Compilers know this for the instruction, and without one it beats their call. */
static inline unsigned ones_in(uint64_t x) {
    x -= x >> 1 & UINT64_C(0x5555555555555555);
    x = (x & UINT64_C(0x3333333333333333)) + (x >> 2 & UINT64_C(0x3333333333333333));
    x = (x + (x >> 4)) & UINT64_C(0x0f0f0f0f0f0f0f0f);
    return (unsigned)(x * UINT64_C(0x0101010101010101) >> 56);
}

/* The bits that differ from the one before: each run's first, and the one after its last. */
static inline uint64_t edges_of(const uint64_t *words, size_t w) {
    return words[w] ^ (words[w] << 1 | (w ? words[w - 1] >> 63 : 0));
}

static inline void set_bits(uint64_t *words, size_t begin, size_t end) {
    while (begin < end) {
        const size_t room = WORD - begin % WORD;
        const size_t length = end - begin < room ? end - begin : room;
        words[begin / WORD] |= UINT64_MAX >> (WORD - length) << begin % WORD;
        begin += length;
    }
}
