/* A pass over a gradient that came as rows, on the CPU. Any thread.
 *
 * Each function takes elements [first, first + count) of a piece, which start a chunk. */
#pragma once

#include "daemon/runner/rows/walk.h"

/* `bookmark` is that of element `first`. */
void rows_run(const struct cpu_pass *pass, const struct piece *piece, uint64_t first,
              uint64_t count, struct bookmark bookmark);

/* Sets the chunks' sums. If nothing is accumulated yet, the piece may be on any device. */
void rows_inspect(const struct work *work, enum isa isa, const struct piece *piece, uint64_t first,
                  uint64_t count);

/* Cuts off the elements at either end in which rows_run() touches no array. */
void rows_narrow(const struct cpu_pass *pass, const struct piece *piece, uint64_t *first,
                 uint64_t *count);

/* For any part: false if it has rows, and the pass only picks at its weights or has no use for its
 * gradient's buffer. Reading ahead would then read mostly what is not needed. */
bool rows_sweep(const struct cpu_pass *pass, const struct part *part, enum buffer buffer);
