#include "daemon/runner/sparse/patterns.h"

#include <math.h>
#include <string.h>

#include "kernels/noise.h"

_Static_assert(PATTERNS_KEPT < 1 << PATTERN_PLANES, "the planes must hold any count");

static uint64_t *row_at(struct patterns patterns, uint64_t row) {
    return patterns.history->rows + row * pattern_words(patterns.elements);
}

static uint64_t *pattern(struct patterns patterns, uint64_t number) {
    return row_at(patterns, number % PATTERN_SLOTS);
}

/* Bit p of each position's count, after `seen` patterns. */
static uint64_t *plane(struct patterns patterns, uint64_t seen, unsigned p) {
    return row_at(patterns, PATTERN_SLOTS + seen % 2 * PATTERN_PLANES + p);
}

void patterns_begin(struct patterns patterns) {
    memset(pattern(patterns, patterns.seen), 0,
           pattern_words(patterns.elements) * sizeof(uint64_t));
}

/* One position from each of PATTERN_SAMPLE equal stretches. A fixed stride would see only some of a
 * matrix's columns. */
static uint64_t sampled_position(uint64_t elements, uint64_t sample) {
    const uint64_t start = sample * elements / PATTERN_SAMPLE;
    const uint64_t length = (sample + 1) * elements / PATTERN_SAMPLE - start;
    return start + ((noise_mix(0, sample) >> 32) * length >> 32);
}

void patterns_add(struct patterns patterns, uint64_t first, size_t count,
                  const struct sparse_mask *mask) {
    uint64_t *row = pattern(patterns, patterns.seen);
    if (patterns.elements <= PATTERN_SAMPLE) {
        memcpy(row + first / 64, mask->words, divide_up(count, 64) * sizeof *row);
        return;
    }
    uint64_t sample = first * PATTERN_SAMPLE / patterns.elements;
    for (bool more = true; more && sample < PATTERN_SAMPLE;) {
        _Atomic uint64_t *word = (_Atomic uint64_t *)&row[sample / 64];
        uint64_t bits = 0;
        do {
            const uint64_t position = sampled_position(patterns.elements, sample);
            const uint64_t i = position - first;
            if (i < count)
                bits |= (mask->words[i / 64] >> i % 64 & 1) << sample % 64;
            more = position < first + count;
        } while (more && ++sample % 64);
        if (bits)
            atomic_fetch_or_explicit(word, bits, memory_order_relaxed);
    }
}

/* Which of 64 counts, given as planes, are at least `least`. */
static uint64_t at_least(const uint64_t *counts, uint64_t least) {
    uint64_t result = UINT64_MAX;
    for (unsigned p = 0; p < PATTERN_PLANES; p++)
        result = least >> p & 1 ? result & counts[p] : result | counts[p];
    return result;
}

static double overlap(const uint64_t *a, const uint64_t *b, uint64_t words) {
    uint64_t both = 0;
    uint64_t either = 0;
    for (uint64_t w = 0; w < words; w++) {
        both += __builtin_popcountll(a[w] & b[w]);
        either += __builtin_popcountll(a[w] | b[w]);
    }
    return either ? (double)both / (double)either : 1;
}

/* Of the values of the last `count` patterns, the staged one included. */
static double mean(struct patterns patterns, const double *values, uint64_t count) {
    double sum = 0;
    for (uint64_t i = 0; i < count; i++)
        sum += values[(patterns.seen - i) % PATTERN_SLOTS];
    return sum / (double)count;
}

static uint64_t scaled_up(struct patterns patterns, uint64_t sampled) {
    return patterns.elements <= PATTERN_SAMPLE
               ? sampled
               : (sampled * patterns.elements + PATTERN_SAMPLE / 2) / PATTERN_SAMPLE;
}

/* The counts move on by the new pattern and the one that it pushes out, 64 positions at a time. */
static void count_stable(struct patterns patterns, uint64_t total, struct pattern_statistics *out) {
    const uint64_t stable = divide_up(4 * total, 5);
    const uint64_t *added = pattern(patterns, patterns.seen);
    const uint64_t *evicted =
        patterns.seen >= PATTERNS_KEPT ? pattern(patterns, patterns.seen - PATTERNS_KEPT) : NULL;
    uint64_t often = 0;
    uint64_t not_seldom = 0;
    for (uint64_t w = 0; w < pattern_words(patterns.elements); w++) {
        const uint64_t down = evicted ? evicted[w] : 0;
        uint64_t carry = added[w] ^ down;
        uint64_t counts[PATTERN_PLANES];
        for (unsigned p = 0; p < PATTERN_PLANES; p++) {
            const uint64_t before = plane(patterns, patterns.seen, p)[w];
            plane(patterns, patterns.seen + 1, p)[w] = counts[p] = before ^ carry;
            carry &= before ^ down;
        }
        often += __builtin_popcountll(at_least(counts, stable));
        not_seldom += __builtin_popcountll(at_least(counts, total - stable + 1));
    }
    out->stable_dense = scaled_up(patterns, often);
    out->stable_sparse =
        patterns.elements - min_u64(scaled_up(patterns, not_seldom), patterns.elements);
}

struct pattern_statistics patterns_finish(struct patterns patterns, uint64_t kept) {
    struct pattern_history *history = patterns.history;
    const uint64_t slot = patterns.seen % PATTERN_SLOTS;
    const uint64_t total = min_u64(patterns.seen, PATTERNS_KEPT - 1) + 1;
    history->sparsity[slot] =
        (double)(patterns.elements - kept) / fmax((double)patterns.elements, 1);
    if (patterns.seen)
        history->overlap[slot] =
            overlap(pattern(patterns, patterns.seen), pattern(patterns, patterns.seen - 1),
                    pattern_words(patterns.elements));
    struct pattern_statistics out = {
        .seen = patterns.seen + 1,
        .sparsity = mean(patterns, history->sparsity, total),
        .stability = total > 1 ? mean(patterns, history->overlap, total - 1) : 1,
    };
    count_stable(patterns, total, &out);
    return out;
}
