/* Adagrad, as torch.optim defines it. */
#pragma once

#include "kernels/rules/shared.h"

enum { ADAGRAD_LR, ADAGRAD_LR_DECAY, ADAGRAD_DECAY, ADAGRAD_START, ADAGRAD_EPS, ADAGRAD_MAXIMIZE };
enum { ADAGRAD_C_L2, ADAGRAD_C_EPS, ADAGRAD_C_STEP };
enum { ADAGRAD_F_NO_EPS = 1 };

VEC_INLINE vf adagrad_apply(const struct coefficients *coefficients, vf weight, vf gradient,
                            vf *slots) {
    const float *c = coefficients->value;
    gradient = with_decay(gradient, weight, c[ADAGRAD_C_L2]);
    slots[0] = v_fma(gradient, gradient, slots[0]);
    const vf scale = v_sqrt(slots[0]) + v_set(c[ADAGRAD_C_EPS]);
    const vf moved = v_fma(v_set(c[ADAGRAD_C_STEP]), gradient / scale, weight);
    /* Without eps, a row that has never had a gradient would get 0 / 0. */
    return __builtin_expect(coefficients->flags & ADAGRAD_F_NO_EPS, 0)
               ? v_select(is_absent(coefficients, gradient), weight, moved)
               : moved;
}

#ifndef __cplusplus
static inline void adagrad_prepare(const double *hyper, uint64_t step, struct coefficients *out) {
    out->maximize = hyper[ADAGRAD_MAXIMIZE] != 0;
    out->value[ADAGRAD_C_L2] = (float)hyper[ADAGRAD_DECAY];
    out->value[ADAGRAD_C_EPS] = (float)hyper[ADAGRAD_EPS];
    out->value[ADAGRAD_C_STEP] =
        (float)(-hyper[ADAGRAD_LR] / (1 + (double)(step - 1) * hyper[ADAGRAD_LR_DECAY]));
    out->flags = out->value[ADAGRAD_C_EPS] == 0 ? ADAGRAD_F_NO_EPS : 0;
}

static inline float adagrad_start(const double *hyper) { return (float)hyper[ADAGRAD_START]; }

static inline bool adagrad_decays(const double *hyper) { return hyper[ADAGRAD_DECAY] != 0; }

RULE_DEFINITION adagrad_rule = {
    .name = "adagrad",
    .hypers =
        {
            [ADAGRAD_LR] = {"lr", HYPER_NON_NEGATIVE, 1e-2},
            [ADAGRAD_LR_DECAY] = {"lr_decay", HYPER_NON_NEGATIVE, 0},
            [ADAGRAD_DECAY] = {"weight_decay", HYPER_NON_NEGATIVE, 0},
            [ADAGRAD_START] = {"initial_accumulator_value", HYPER_NON_NEGATIVE, 0},
            [ADAGRAD_EPS] = {"eps", HYPER_NON_NEGATIVE, 1e-10},
            [ADAGRAD_MAXIMIZE] = {"maximize", HYPER_FLAG, 0},
        },
    .slots = {"sum"},
    .scales = {"sum_scales"},
    .squares = 1,
    .slots_needed = first_slot_only,
    .prepare = adagrad_prepare,
    .initial_state = adagrad_start,
    .takes = TAKES_EITHER,
    .decays = adagrad_decays,
};
#endif
