/* A pass over the step's pieces on the CPU. Called by the runner's main thread. */
#pragma once

#include "daemon/runner/paging/pager.h"
#include "daemon/runner/read_ahead.h"
#include "daemon/runner/trainer.h"
#include "daemon/runner/work.h"

/* Zero it, and set the members above the gap. */
struct cpu_pass {
    const struct work *work;
    struct workers *workers;
    const struct trainer *trainer;
    enum isa isa;

    enum pass_kind kind;
    uint64_t first_chunk;  /* of `work->on_cpu` */
    float *direction;      /* of the matrix in hand */
    atomic_bool abandoned; /* the trainer gave up, which leaves the pass half done */
    struct read_ahead ahead;
    _Atomic uint32_t chunks_left[MAX_SEGMENTS];
};

/* Empties the journals. Until the next reset, an update or an accumulation changes each element
 * once, however often it is run, by this runner or by its successors. */
void cpu_pass_reset(const struct cpu_pass *pass);

/* Starts on each of a GPU's segments once the trainer has delivered it, and after an update tells
 * the trainer at once, so the copies both ways overlap the pass. Fails only if a page is damaged.
 */
gradd_code cpu_pass_run(struct cpu_pass *pass, enum pass_kind kind, gradd_error *error);

/* Over the pieces of one matrix, whose element 0 is at `direction`. PASS_DIRECTION stores it, and
 * its chunks' sums of squares. PASS_DESCENT moves the weights against it, once like an update, if
 * the matrices come in the order of their pieces. */
gradd_code cpu_pass_run_matrix(struct cpu_pass *pass, enum pass_kind kind, struct pieces pieces,
                               float *direction, gradd_error *error);
