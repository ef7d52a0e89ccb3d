/* The sparse manager's work on a tensor's chunks. Any thread.
 *
 * A new residual is a function of the gradient, the old residual and the staged ledger. So that
 * ledger is all that a step stages, and the update writes the residual in place, under its journal.
 */
#pragma once

#include "daemon/job_rule.h"
#include "daemon/runner/sparse/patterns.h"
#include "daemon/runner/work.h"

/* A threshold below every magnitude. */
#define KEEP_ALL (-1.0F)

/* What the passes before the decision find out about a chunk of x, the gradient plus residual. */
struct sifted_chunk {
    struct sparse_moments moments;
    double kept_squares, left_squares;
    uint32_t kept, size; /* elements, and the bytes of their record */
    uint64_t offset;     /* of that record in the payload */
};

struct sparse_entry *sifted_entry(const struct work *work, const struct part *part);
/* The staged one. */
struct sparse_ledger *sifted_ledger(const struct work *work, const struct part *part);
struct sparse_format sifted_format(const struct work *work, const struct part *part);
/* Its history is null if the job tracks none. */
struct patterns sifted_patterns(const struct work *work, const struct part *part);
struct sparse_source sifted_source(const struct work *work, const struct piece *piece,
                                   const struct buffers *buffers, uint64_t element);

/* Of a Process that keeps blocks. */
struct sparse_blocks sifted_blocks(const struct work *work, const struct part *part);
uint8_t *sifted_block_flags(const struct work *work, const struct part *part);

/* Notes what the chunk at `element` of a piece keeps, but for its sums. */
void sifted_note_mask(const struct work *work, const struct piece *piece, uint64_t element,
                      const struct sparse_mask *mask);

static inline struct sifted_chunk *sifted_chunk_at(const struct work *work,
                                                   const struct piece *piece, uint64_t element) {
    return work->sifted + (piece->sums - work->chunk_sums) + element / CHUNK_ELEMENTS;
}

/* One pass over elements [first, first + count) of a piece in host memory. They take twice as many
 * places in the journal. */
void sifted_run(const struct work *work, enum isa isa, enum pass_kind kind,
                const struct piece *piece, uint64_t first, uint64_t count,
                struct bookmark bookmark);
