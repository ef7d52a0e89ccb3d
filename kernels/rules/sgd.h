/* Stochastic gradient descent with momentum, as torch.optim defines it. */
#pragma once

#include "kernels/rules/shared.h"

enum { SGD_LR, SGD_MOMENTUM, SGD_DAMPENING, SGD_DECAY, SGD_NESTEROV, SGD_MAXIMIZE };
enum { SGD_C_L2, SGD_C_KEEP, SGD_C_TAKE, SGD_C_STEP };
enum { SGD_F_FIRST = 1, SGD_F_NESTEROV = 2 };

VEC_INLINE vf sgd_apply(const struct coefficients *coefficients, vf weight, vf gradient,
                        vf *slots) {
    const float *c = coefficients->value;
    gradient = with_decay(gradient, weight, c[SGD_C_L2]);
    if (coefficients->slots) {
        slots[0] = coefficients->flags & SGD_F_FIRST
                       ? gradient
                       : blend(c[SGD_C_KEEP], slots[0], c[SGD_C_TAKE], gradient);
        gradient = coefficients->flags & SGD_F_NESTEROV
                       ? v_fma(v_set(c[SGD_C_KEEP]), slots[0], gradient)
                       : slots[0];
    }
    return v_fma(v_set(c[SGD_C_STEP]), gradient, weight);
}

#ifndef __cplusplus
static inline void sgd_prepare(const double *hyper, uint64_t step, struct coefficients *out) {
    out->maximize = hyper[SGD_MAXIMIZE] != 0;
    out->value[SGD_C_L2] = (float)hyper[SGD_DECAY];
    out->value[SGD_C_KEEP] = (float)hyper[SGD_MOMENTUM];
    out->value[SGD_C_TAKE] = (float)(1 - hyper[SGD_DAMPENING]);
    out->value[SGD_C_STEP] = (float)-hyper[SGD_LR];
    out->flags = (step == 1 ? SGD_F_FIRST : 0) | (hyper[SGD_NESTEROV] != 0 ? SGD_F_NESTEROV : 0);
}

static inline unsigned sgd_slots(const double *hyper) { return hyper[SGD_MOMENTUM] != 0; }

static inline const char *sgd_conflict(const double *hyper) {
    if (hyper[SGD_NESTEROV] != 0 && hyper[SGD_DAMPENING] != 0)
        return "nesterov needs dampening = 0";
    return NULL;
}

static inline bool sgd_decays(const double *hyper) { return hyper[SGD_DECAY] != 0; }

static inline bool sgd_coasts(const double *hyper) { return hyper[SGD_MOMENTUM] != 0; }

RULE_DEFINITION sgd_rule = {
    .name = "sgd",
    .hypers =
        {
            [SGD_LR] = {"lr", HYPER_NON_NEGATIVE, 1e-3},
            [SGD_MOMENTUM] = {"momentum", HYPER_NON_NEGATIVE, 0},
            [SGD_DAMPENING] = {"dampening", HYPER_UP_TO_ONE, 0},
            [SGD_DECAY] = {"weight_decay", HYPER_NON_NEGATIVE, 0},
            [SGD_NESTEROV] = {"nesterov", HYPER_FLAG, 0},
            [SGD_MAXIMIZE] = {"maximize", HYPER_FLAG, 0},
        },
    .slots = {"momentum_buffer"},
    .scales = {"momentum_buffer_scales"},
    .slots_needed = sgd_slots,
    .prepare = sgd_prepare,
    .conflict = sgd_conflict,
    .takes = TAKES_EITHER,
    .decays = sgd_decays,
    .coasts = sgd_coasts,
};
#endif
