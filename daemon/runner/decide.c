#include "daemon/runner/decide.h"

#include <math.h>

enum { GROWTH_INTERVAL = 2000 };
/* The epsilon of torch.nn.utils.clip_grad_norm_, so that both clip alike. */
#define CLIP_EPSILON 1e-6

bool decide_ends_window(const struct step_inputs *inputs) {
    return inputs->before.accumulated_steps + 1 >= inputs->config.accumulation_steps;
}

bool decide_overflowed(const struct step_inputs *inputs) {
    return inputs->request.overflow || inputs->before.accumulated_overflow;
}

float decide_unscale(const struct step_inputs *inputs) {
    const double own = inputs->request.gradient_scale;
    return (float)(1 / (inputs->before.loss_scale * (own != 0 ? own : 1)));
}

bool decide_needs_norm(const struct step_inputs *inputs) {
    return decide_ends_window(inputs) && !decide_overflowed(inputs) &&
           (inputs->request.max_grad_norm != 0 || inputs->config.loss_scale != LOSS_SCALE_NONE ||
            inputs->config.sparse.enabled || team_keeps_residuals(&inputs->config.team) ||
            team_steps_alone(&inputs->config.team));
}

static void adapt_loss_scale(struct progress *progress, bool skipped) {
    if (!skipped && ++progress->good_updates < GROWTH_INTERVAL)
        return;
    progress->good_updates = 0;
    const double next = progress->loss_scale * (skipped ? 0.5 : 2);
    progress->loss_scale = fmin(fmax(next, LEAST_LOSS_SCALE), MOST_LOSS_SCALE);
}

struct decision decide(const struct step_inputs *inputs, double sum_squares) {
    struct decision decision = {.unscale = decide_unscale(inputs), .after = inputs->before};
    struct progress *after = &decision.after;
    after->completed_steps++;
    if (!decide_ends_window(inputs)) {
        decision.action = STEP_ACCUMULATE;
        after->accumulated_steps++;
        after->accumulated_overflow = decide_overflowed(inputs);
        return decision;
    }

    double factor = 1 / (double)inputs->config.accumulation_steps;
    double clip = 1;
    bool skipped = decide_overflowed(inputs);
    if (decide_needs_norm(inputs)) {
        decision.inspected = true;
        decision.grad_norm = sqrt(sum_squares) * factor;
        skipped = !isfinite(decision.grad_norm);
        if (inputs->request.max_grad_norm != 0)
            clip = fmin(1, inputs->request.max_grad_norm / (decision.grad_norm + CLIP_EPSILON));
    }
    decision.action = skipped ? STEP_SKIP : STEP_UPDATE;
    decision.factor = (float)(factor * clip);
    decision.clip = (float)clip;
    after->completed_updates += !skipped;
    after->accumulated_steps = 0;
    after->accumulated_overflow = false;
    if (inputs->config.loss_scale == LOSS_SCALE_DYNAMIC)
        adapt_loss_scale(after, skipped);
    return decision;
}
