/* Lion: Chen et al., "Symbolic Discovery of Optimization Algorithms", 2023. */
#pragma once

#include "kernels/rules/shared.h"

enum { LION_LR, LION_BETA1, LION_BETA2, LION_DECAY, LION_MAXIMIZE };

enum { LION_C_SHRINK, LION_C_KEEP1, LION_C_TAKE1, LION_C_KEEP2, LION_C_TAKE2, LION_C_STEP };

VEC_INLINE vf lion_apply(const struct coefficients *coefficients, vf weight, vf gradient,
                         vf *slots) {
    const float *c = coefficients->value;
    const vf mix = blend(c[LION_C_KEEP1], slots[0], c[LION_C_TAKE1], gradient);
    /* Zero and NaN are their own sign, so a NaN gradient shows in the weight. */
    const vf sign = v_select(v_greater(mix, v_set(0)), v_set(1),
                             v_select(v_greater(v_set(0), mix), v_set(-1), mix));
    slots[0] = blend(c[LION_C_KEEP2], slots[0], c[LION_C_TAKE2], gradient);
    return v_fma(v_set(c[LION_C_STEP]), sign, weight * v_set(c[LION_C_SHRINK]));
}

#ifndef __cplusplus
static inline void lion_prepare(const double *hyper, uint64_t step, struct coefficients *out) {
    (void)step;
    out->maximize = hyper[LION_MAXIMIZE] != 0;
    out->value[LION_C_SHRINK] = (float)(1 - hyper[LION_LR] * hyper[LION_DECAY]);
    out->value[LION_C_KEEP1] = (float)hyper[LION_BETA1];
    out->value[LION_C_TAKE1] = (float)(1 - hyper[LION_BETA1]);
    out->value[LION_C_KEEP2] = (float)hyper[LION_BETA2];
    out->value[LION_C_TAKE2] = (float)(1 - hyper[LION_BETA2]);
    out->value[LION_C_STEP] = (float)-hyper[LION_LR];
}

RULE_DEFINITION lion_rule = {
    .name = "lion",
    .hypers =
        {
            [LION_LR] = {"lr", HYPER_NON_NEGATIVE, 1e-4},
            [LION_BETA1] = {"beta1", HYPER_BELOW_ONE, 0.9},
            [LION_BETA2] = {"beta2", HYPER_BELOW_ONE, 0.99},
            [LION_DECAY] = {"weight_decay", HYPER_NON_NEGATIVE, 0},
            [LION_MAXIMIZE] = {"maximize", HYPER_FLAG, 0},
        },
    .slots = {"exp_avg"},
    .scales = {"exp_avg_scales"},
    .slots_needed = first_slot_only,
    .prepare = lion_prepare,
};
#endif
