/* Muon, as torch.optim defines it, and AdamW for the groups that say so.
 *
 * The body does only what is element by element: a matrix's momentum and its weight decay. The
 * orthogonalised update follows from the new momentum, and is the runner's (runner/matrices/). */
#pragma once

#include "kernels/rules/adam.h"

enum {
    MUON_LR,
    MUON_DECAY,
    MUON_MOMENTUM, /* AdamW's beta1 too */
    MUON_NESTEROV,
    MUON_A,
    MUON_B,
    MUON_C,
    MUON_EPS,
    MUON_STEPS,
    MUON_ADJUST,
    MUON_ADAMW,
    MUON_BETA2
};

/* The values of MUON_ADJUST. */
enum { MUON_ORIGINAL, MUON_MATCH_RMS_ADAMW, MUON_SPECTRAL_UNCLAMPED };

/* The shares of the new momentum and of the gradient in the direction that is orthogonalised. */
enum { MUON_C_MOMENTUM = ADAM_C_STEP + 1, MUON_C_GRADIENT };

/* The state stays as it is, and the direction takes the weight's place. */
enum { MUON_F_DIRECTION = 1 };

/* AdamW has the two before it. */
enum { MUON_SLOT = 2 };

VEC_INLINE vf muon_apply(const struct coefficients *coefficients, vf weight, vf gradient,
                         vf *slots) {
    const float *c = coefficients->value;
    if (!(coefficients->slots >> MUON_SLOT))
        return adam_apply(coefficients, weight, gradient, slots);
    if (coefficients->flags & MUON_F_DIRECTION)
        return blend(c[MUON_C_MOMENTUM], slots[MUON_SLOT], c[MUON_C_GRADIENT], gradient);
    slots[MUON_SLOT] = blend(c[ADAM_C_KEEP1], slots[MUON_SLOT], c[ADAM_C_TAKE1], gradient);
    return weight * v_set(c[ADAM_C_SHRINK]);
}

#ifndef __cplusplus
static inline void muon_prepare(const double *hyper, uint64_t step, struct coefficients *out) {
    const double momentum = hyper[MUON_MOMENTUM];
    if (hyper[MUON_ADAMW] != 0) {
        const double adam[RULE_MAX_HYPERS] = {
            [ADAM_LR] = hyper[MUON_LR],       [ADAM_BETA1] = momentum,
            [ADAM_BETA2] = hyper[MUON_BETA2], [ADAM_EPS] = hyper[MUON_EPS],
            [ADAM_DECAY] = hyper[MUON_DECAY],
        };
        adamw_prepare(adam, step, out);
        return;
    }
    const bool nesterov = hyper[MUON_NESTEROV] != 0;
    out->value[ADAM_C_SHRINK] = (float)(1 - hyper[MUON_LR] * hyper[MUON_DECAY]);
    out->value[ADAM_C_KEEP1] = (float)momentum;
    out->value[ADAM_C_TAKE1] = (float)(1 - momentum);
    out->value[MUON_C_MOMENTUM] = nesterov ? (float)momentum : 1;
    out->value[MUON_C_GRADIENT] = nesterov ? (float)(1 - momentum) : 0;
}

static inline unsigned muon_slots(const double *hyper) {
    return hyper[MUON_ADAMW] != 0 ? 3 : 1U << MUON_SLOT;
}

static inline bool muon_is_count(double value, double most) {
    return value <= most && value == (int)value;
}

static inline const char *muon_conflict(const double *hyper) {
    if (!muon_is_count(hyper[MUON_STEPS], 99))
        return "ns_steps must be a whole number below 100";
    if (!muon_is_count(hyper[MUON_ADJUST], MUON_SPECTRAL_UNCLAMPED))
        return "adjust_lr_fn must be 0 (original), 1 (match_rms_adamw) or 2 (spectral_unclamped)";
    if (hyper[MUON_ADAMW] != 0 && hyper[MUON_MOMENTUM] >= 1)
        return "AdamW's beta1, which is this rule's momentum, must be below 1";
    return NULL;
}

RULE_DEFINITION muon_rule = {
    .name = "muon",
    .hypers =
        {
            [MUON_LR] = {"lr", HYPER_NON_NEGATIVE, 1e-3},
            [MUON_DECAY] = {"weight_decay", HYPER_NON_NEGATIVE, 0.1},
            [MUON_MOMENTUM] = {"momentum", HYPER_NON_NEGATIVE, 0.95},
            [MUON_NESTEROV] = {"nesterov", HYPER_FLAG, 1},
            [MUON_A] = {"ns_a", HYPER_FINITE, 3.4445},
            [MUON_B] = {"ns_b", HYPER_FINITE, -4.7750},
            [MUON_C] = {"ns_c", HYPER_FINITE, 2.0315},
            [MUON_EPS] = {"eps", HYPER_NON_NEGATIVE, 1e-7},
            [MUON_STEPS] = {"ns_steps", HYPER_NON_NEGATIVE, 5},
            [MUON_ADJUST] = {"adjust_lr_fn", HYPER_NON_NEGATIVE, MUON_ORIGINAL},
            [MUON_ADAMW] = {"adamw", HYPER_FLAG, 0},
            [MUON_BETA2] = {"beta2", HYPER_BELOW_ONE, 0.999},
        },
    .slots = {"exp_avg", "exp_avg_sq", "momentum_buffer"},
    .scales = {"exp_avg_scales", "exp_avg_sq_scales", "momentum_buffer_scales"},
    .squares = 2,
    .matrix_slots = 1U << MUON_SLOT,
    .slots_needed = muon_slots,
    .prepare = muon_prepare,
    .conflict = muon_conflict,
};
#endif
