/* The sparse manager's part in a step (docs/sparse.md), between the passes that step.c runs. It
 * does nothing in a job that has none. The main thread only. */
#pragma once

#include "daemon/runner/sparse/chunks.h"

/* Stages each ledger, with its threshold. Returns whether any of those is yet to be adapted, by
 * PASS_MOMENTS and then sifting_adapt(). */
bool sifting_begin(const struct work *work);
void sifting_adapt(const struct work *work);

/* Before PASS_INSPECT, for a Process that keeps blocks. */
void sifting_mark_blocks(const struct work *work, struct workers *workers, enum isa isa);

/* After PASS_INSPECT: chooses dense or sparse, counts the update in the staged ledger, and sets
 * the `chunk_sums` to the squares of what is kept. */
void sifting_conclude(const struct work *work);

/* After PASS_ENCODE. Refuses a gradient that is not finite. */
gradd_code sifting_finish_payload(const struct work *work, gradd_error *error);

/* Makes the staged ledgers current, after PASS_UPDATE. It may be repeated. */
void sifting_commit(const struct work *work);
