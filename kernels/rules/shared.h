/* What several rules have in common. */
#pragma once

#include "kernels/rule.h"
#include "kernels/vec/vec.h"

#define RULE_DEFINITION static const struct rule __attribute__((unused))

static inline unsigned first_slot_only(const double *hyper) {
    (void)hyper;
    return 1;
}

/* The gradient with L2 decay added. A decay of zero adds nothing, even to an infinite weight. */
VEC_INLINE vf with_decay(vf gradient, vf weight, float decay) {
    return __builtin_expect(decay != 0, 0) ? v_fma(weight, v_set(decay), gradient) : gradient;
}

/* Whether it was ABSENT_GRADIENT, before `maximize` turned its sign. The bits are compared as a
 * float near 1, because the two zeros are equal. */
VEC_INLINE vm is_absent(const struct coefficients *coefficients, vf gradient) {
    const vf to_one = v_set(coefficients->maximize ? 1.0F : -1.0F);
    return v_equal(v_from_bits(vi_xor(v_bits(gradient), v_bits(to_one))), v_set(1));
}

/* `keep * average + take * sample` */
VEC_INLINE vf blend(float keep, vf average, float take, vf sample) {
    return v_fma(v_set(keep), average, v_set(take) * sample);
}
