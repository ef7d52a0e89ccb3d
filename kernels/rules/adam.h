/* Adam and AdamW, as torch.optim defines them. */
#pragma once

#include <math.h>

#include "kernels/rules/shared.h"

enum {
    ADAM_LR,
    ADAM_BETA1,
    ADAM_BETA2,
    ADAM_EPS,
    ADAM_DECAY,
    ADAM_AMSGRAD,
    ADAM_MAXIMIZE,
    ADAM_DECOUPLED
};

enum {
    ADAM_C_L2,
    ADAM_C_SHRINK,
    ADAM_C_KEEP1,
    ADAM_C_TAKE1,
    ADAM_C_KEEP2,
    ADAM_C_TAKE2,
    ADAM_C_UNBIAS2,
    ADAM_C_EPS,
    ADAM_C_STEP
};

enum { ADAM_SQUARES = 6 };

VEC_INLINE vf adam_apply(const struct coefficients *coefficients, vf weight, vf gradient,
                         vf *slots) {
    const float *c = coefficients->value;
    gradient = with_decay(gradient, weight, c[ADAM_C_L2]);
    slots[0] = blend(c[ADAM_C_KEEP1], slots[0], c[ADAM_C_TAKE1], gradient);
    slots[1] =
        v_fma(v_set(c[ADAM_C_TAKE2]) * gradient, gradient, v_set(c[ADAM_C_KEEP2]) * slots[1]);
    vf variance = slots[1];
    if (coefficients->slots & 4)
        variance = slots[2] = v_select(v_greater(slots[2], variance), slots[2], variance);
    const vf scale = v_fma(v_sqrt(variance), v_set(c[ADAM_C_UNBIAS2]), v_set(c[ADAM_C_EPS]));
    return v_fma(v_set(c[ADAM_C_STEP]), slots[0] / scale, weight * v_set(c[ADAM_C_SHRINK]));
}

#ifndef __cplusplus
/* By squaring, because pow() may round differently from one C library to the next. */
static inline double adam_power(double base, uint64_t exponent) {
    double result = 1;
    for (; exponent; exponent >>= 1) {
        if (exponent & 1)
            result *= base;
        base *= base;
    }
    return result;
}

static inline void adam_fill(const double *hyper, uint64_t step, bool decoupled,
                             struct coefficients *out) {
    float *c = out->value;
    out->maximize = hyper[ADAM_MAXIMIZE] != 0;
    c[ADAM_C_L2] = decoupled ? 0 : (float)hyper[ADAM_DECAY];
    c[ADAM_C_SHRINK] = decoupled ? (float)(1 - hyper[ADAM_LR] * hyper[ADAM_DECAY]) : 1;
    c[ADAM_C_KEEP1] = (float)hyper[ADAM_BETA1];
    c[ADAM_C_TAKE1] = (float)(1 - hyper[ADAM_BETA1]);
    c[ADAM_C_KEEP2] = (float)hyper[ADAM_BETA2];
    c[ADAM_C_TAKE2] = (float)(1 - hyper[ADAM_BETA2]);
    c[ADAM_C_UNBIAS2] = (float)(1 / sqrt(1 - adam_power(hyper[ADAM_BETA2], step)));
    c[ADAM_C_EPS] = (float)hyper[ADAM_EPS];
    c[ADAM_C_STEP] = (float)(-hyper[ADAM_LR] / (1 - adam_power(hyper[ADAM_BETA1], step)));
}

static inline void adam_prepare(const double *hyper, uint64_t step, struct coefficients *out) {
    adam_fill(hyper, step, hyper[ADAM_DECOUPLED] != 0, out);
}

static inline void adamw_prepare(const double *hyper, uint64_t step, struct coefficients *out) {
    adam_fill(hyper, step, true, out);
}

static inline unsigned adam_slots(const double *hyper) { return hyper[ADAM_AMSGRAD] != 0 ? 7 : 3; }

#define ADAM_HYPERS(decay)                                                                         \
    [ADAM_LR] = {"lr", HYPER_NON_NEGATIVE, 1e-3}, [ADAM_BETA1] = {"beta1", HYPER_BELOW_ONE, 0.9},  \
    [ADAM_BETA2] = {"beta2", HYPER_BELOW_ONE, 0.999},                                              \
    [ADAM_EPS] = {"eps", HYPER_NON_NEGATIVE, 1e-8},                                                \
    [ADAM_DECAY] = {"weight_decay", HYPER_NON_NEGATIVE, (decay)},                                  \
    [ADAM_AMSGRAD] = {"amsgrad", HYPER_FLAG, 0}, [ADAM_MAXIMIZE] = {"maximize", HYPER_FLAG, 0}

RULE_DEFINITION adam_rule = {
    .name = "adam",
    .hypers = {ADAM_HYPERS(0), [ADAM_DECOUPLED] = {"decoupled_weight_decay", HYPER_FLAG, 0}},
    .slots = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"},
    .scales = {"exp_avg_scales", "exp_avg_sq_scales", "max_exp_avg_sq_scales"},
    .squares = ADAM_SQUARES,
    .slots_needed = adam_slots,
    .prepare = adam_prepare,
};

RULE_DEFINITION adamw_rule = {
    .name = "adamw",
    .hypers = {ADAM_HYPERS(1e-2)},
    .slots = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"},
    .scales = {"exp_avg_scales", "exp_avg_sq_scales", "max_exp_avg_sq_scales"},
    .squares = ADAM_SQUARES,
    .slots_needed = adam_slots,
    .prepare = adamw_prepare,
};
#endif
