/* What several rules have in common. */
#pragma once

#include "kernels/rule.h"
#include "kernels/vec/vec.h"

#define RULE_DEFINITION static const struct rule __attribute__((unused))

static inline unsigned first_slot_only(const double *hyper) {
    (void)hyper;
    return 1;
}

static inline float direction(double maximize) { return maximize != 0 ? -1.0F : 1.0F; }

/* The gradient to descend along, with L2 decay added. A decay of zero adds nothing, even to an
 * infinite weight. */
VEC_INLINE vf descent(vf gradient, float sign, vf weight, float decay) {
    gradient = gradient * v_set(sign);
    return decay != 0 ? v_fma(weight, v_set(decay), gradient) : gradient;
}

/* `keep * average + take * sample` */
VEC_INLINE vf blend(float keep, vf average, float take, vf sample) {
    return v_fma(v_set(keep), average, v_set(take) * sample);
}
