/* The sparse manager's part of a job's memory (job_memory.h): each tensor's threshold, statistics
 * and last patterns.
 *
 * Invariants:
 * - A step writes only to the ledger and the patterns that are not the current ones. Its commit is
 *   one store for each tensor, which may be repeated.
 * - Nothing in the patterns or the statistics changes a weight. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

#include "common/util.h"

enum {
    PATTERNS_KEPT = 100,
    /* A larger tensor's patterns are of this many of its positions. */
    PATTERN_SAMPLE = 1 << 14,
};

struct pattern_statistics {
    uint64_t seen; /* ever; the rest is of the last PATTERNS_KEPT */
    double sparsity, stability;
    uint64_t stable_dense, stable_sparse;
};

struct sparse_ledger {
    uint64_t updates, sparse_updates;
    uint64_t dense_bytes, encoded_bytes, saved_bytes;
    struct pattern_statistics patterns;
    /* Of the last update. */
    uint64_t size;
    double residual_norm;
    float threshold;
    uint32_t dense;
};

struct sparse_entry {
    /* The tensor's own threshold, if it has one. gradd may store it while a step runs. */
    _Atomic uint64_t threshold;
    _Atomic uint32_t current;
    uint32_t staged;
    struct sparse_ledger ledgers[2];
};

static inline const struct sparse_ledger *sparse_current(const struct sparse_entry *entry) {
    return &entry->ledgers[entry->current & 1];
}

/* Thresholds are never negative, which leaves the sign to say that there is one. */
union threshold_word {
    uint64_t bits;
    double value;
};

static inline void sparse_set_threshold(struct sparse_entry *entry, const double *threshold) {
    entry->threshold =
        threshold ? (union threshold_word){.value = *threshold}.bits | UINT64_C(1) << 63 : 0;
}

/* Leaves `out` alone if the tensor has none of its own. */
static inline bool sparse_own_threshold(const struct sparse_entry *entry, double *out) {
    const union threshold_word word = {entry->threshold};
    if (word.bits)
        *out = -word.value;
    return word.bits != 0;
}

/* The start of a tensor's "patterns" buffer. Rows of one bit for each sampled position follow: one
 * for each slot, and two sets of PATTERN_PLANES, which count how often each was kept. The spare
 * slot and the second set are where a step stages. */
enum { PATTERN_SLOTS = PATTERNS_KEPT + 1, PATTERN_PLANES = 7 };

struct pattern_history {
    double sparsity[PATTERN_SLOTS];
    double overlap[PATTERN_SLOTS]; /* with the pattern before */
    uint64_t rows[];
};

static inline uint64_t pattern_positions(uint64_t elements) {
    return min_u64(elements, PATTERN_SAMPLE);
}

static inline uint64_t pattern_words(uint64_t elements) {
    return divide_up(pattern_positions(elements), 64);
}

static inline uint64_t pattern_history_size(uint64_t elements) {
    return sizeof(struct pattern_history) +
           (PATTERN_SLOTS + 2 * PATTERN_PLANES) * pattern_words(elements) * sizeof(uint64_t);
}
