/* Gradients that are reduced during backward, so that the step has only the rest to exchange. The
 * trainer announces them, and the members agree on rounds of them (offers.h). The main thread only.
 *
 * Invariants:
 * - It is all a guess. The step keeps a tensor's early sum only if every member still has the very
 *   bytes that it put in, so nothing else need know of it: a trainer may do anything meanwhile.
 * - Members have the same rounds, and forget them together: with the epoch, or at the verdict of a
 *   step's first meeting. So they agree on what has left. Nothing here outlives the runner.
 * - A tensor leaves early at most once between two such verdicts. */
#pragma once

#include "daemon/runner/decide.h"
#include "daemon/runner/exchange/reduce.h"
#include "daemon/runner/team/offers.h"

struct team;

/* Beside a tensor's marks at that meeting: what this member sent of it is out of date. */
enum { MARK_STALE = 1 << 7 };

/* Zero it at first. */
struct early {
    uint32_t rounds; /* in this epoch */
    bool in_step;
    uint32_t tensor_count; /* that the next four have room for */
    struct early_tensor *tensors;
    struct load_part *parts;
    uint64_t *prints;
    struct offer *offer;
    double gradient_scale; /* of the last step, as a guess at the next */
    uint32_t pause;        /* the updates that are yet to do without it */
    uint32_t last_pause;
};

/* When the epoch has ended. */
static inline void early_forget(struct early *early) { early->rounds = early->tensor_count = 0; }

/* Returns when gradd has a command, or nothing can leave early. The runner is then free to serve it
 * for any time. */
void early_await_command(struct team *team);

/* Comes just before a step's first meeting, and adds MARK_STALE to what this member brings. While
 * it waits there, it takes part in the rounds of those who are still in backward. */
void early_enter_step(struct team *team, const struct step_inputs *inputs, uint8_t *marks);

/* Comes right after that meeting's verdict, with all members' marks in the team's record. */
void early_conclude(struct team *team, bool exchanges);

/* After that: whether the tensor's "reduced" is this step's already. */
bool early_has_reduced(const struct early *early, uint32_t tensor);
