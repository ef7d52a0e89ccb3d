/* Adam for the rows that have a gradient, as torch.optim.SparseAdam defines it. The others keep
 * their weights and moments, and eps is added before the second moment's bias is corrected. */
#pragma once

#include "kernels/rules/adam.h"

enum {
    SPARSE_ADAM_LR,
    SPARSE_ADAM_BETA1,
    SPARSE_ADAM_BETA2,
    SPARSE_ADAM_EPS,
    SPARSE_ADAM_MAXIMIZE
};
enum {
    SPARSE_ADAM_C_KEEP1,
    SPARSE_ADAM_C_TAKE1,
    SPARSE_ADAM_C_KEEP2,
    SPARSE_ADAM_C_TAKE2,
    SPARSE_ADAM_C_EPS,
    SPARSE_ADAM_C_STEP
};

VEC_INLINE vf sparse_adam_apply(const struct coefficients *coefficients, vf weight, vf gradient,
                                vf *slots) {
    const float *c = coefficients->value;
    const vf mean = blend(c[SPARSE_ADAM_C_KEEP1], slots[0], c[SPARSE_ADAM_C_TAKE1], gradient);
    const vf square = v_fma(v_set(c[SPARSE_ADAM_C_TAKE2]) * gradient, gradient,
                            v_set(c[SPARSE_ADAM_C_KEEP2]) * slots[1]);
    const vf scale = v_sqrt(square) + v_set(c[SPARSE_ADAM_C_EPS]);
    const vm absent = is_absent(coefficients, gradient);
    slots[0] = v_select(absent, slots[0], mean);
    slots[1] = v_select(absent, slots[1], square);
    return v_select(absent, weight, v_fma(v_set(c[SPARSE_ADAM_C_STEP]), mean / scale, weight));
}

#ifndef __cplusplus
static inline void sparse_adam_prepare(const double *hyper, uint64_t step,
                                       struct coefficients *out) {
    float *c = out->value;
    const double beta1 = hyper[SPARSE_ADAM_BETA1];
    const double beta2 = hyper[SPARSE_ADAM_BETA2];
    out->maximize = hyper[SPARSE_ADAM_MAXIMIZE] != 0;
    c[SPARSE_ADAM_C_KEEP1] = (float)beta1;
    c[SPARSE_ADAM_C_TAKE1] = (float)(1 - beta1);
    c[SPARSE_ADAM_C_KEEP2] = (float)beta2;
    c[SPARSE_ADAM_C_TAKE2] = (float)(1 - beta2);
    c[SPARSE_ADAM_C_EPS] = (float)hyper[SPARSE_ADAM_EPS];
    c[SPARSE_ADAM_C_STEP] = (float)(-hyper[SPARSE_ADAM_LR] * sqrt(1 - adam_power(beta2, step)) /
                                    (1 - adam_power(beta1, step)));
}

static inline unsigned sparse_adam_slots(const double *hyper) {
    (void)hyper;
    return 3;
}

RULE_DEFINITION sparse_adam_rule = {
    .name = "sparse_adam",
    .hypers =
        {
            [SPARSE_ADAM_LR] = {"lr", HYPER_NON_NEGATIVE, 1e-3},
            [SPARSE_ADAM_BETA1] = {"beta1", HYPER_BELOW_ONE, 0.9},
            [SPARSE_ADAM_BETA2] = {"beta2", HYPER_BELOW_ONE, 0.999},
            [SPARSE_ADAM_EPS] = {"eps", HYPER_NON_NEGATIVE, 1e-8},
            [SPARSE_ADAM_MAXIMIZE] = {"maximize", HYPER_FLAG, 0},
        },
    .slots = {"exp_avg", "exp_avg_sq"},
    .scales = {"exp_avg_scales", "exp_avg_sq_scales"},
    .squares = 2,
    .slots_needed = sparse_adam_slots,
    .prepare = sparse_adam_prepare,
    .takes = TAKES_ROWS,
};
#endif
