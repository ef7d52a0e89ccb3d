/* What lets a pass in place be killed at any instruction, and be finished by another process.
 *
 * Invariant: every element before the marker's position has its new value, and every element after
 * it has its old one, but for the next `length`, whose old values are in `old`. Only the death of a
 * process is survived, not of the machine, so it is enough that the compiler keeps the order. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#include "kernels/rule.h"
#include "kernels/state.h"

/* The most elements that are in doubt at once; with small state, a whole block is. */
enum { JOURNAL_RUN = 16 };

/* The rows of `old`. Accumulation keeps its sum in the first. */
enum {
    JOURNAL_WEIGHTS,
    JOURNAL_MASTER,
    JOURNAL_SLOT,
    JOURNAL_ROWS = JOURNAL_SLOT + RULE_MAX_SLOTS
};

/* It holds no pointers, and serves one thread at a time. */
struct journal {
    _Atomic uint64_t marker; /* position << JOURNAL_LENGTH_BITS | length */
    uint8_t old_scales[RULE_MAX_SLOTS];
    _Alignas(64) unsigned char old[JOURNAL_ROWS][STATE_BLOCK * sizeof(float)];
};

enum { JOURNAL_LENGTH_BITS = 8 };

/* No store moves across this one, either way. */
static inline void journal_mark(struct journal *journal, uint64_t position, uint64_t length) {
    atomic_signal_fence(memory_order_seq_cst);
    atomic_store_explicit(&journal->marker, (position << JOURNAL_LENGTH_BITS) + length,
                          memory_order_relaxed);
    atomic_signal_fence(memory_order_seq_cst);
}

/* Says that nothing has been done. */
static inline void journal_reset(struct journal *journal) { journal_mark(journal, 0, 0); }
