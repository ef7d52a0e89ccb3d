/* Float64 arithmetic with a running error bound: `error` is how far the same calculation may stray
 * from `value` in fp32, to first order. It gives each element its own tolerance, a few units in the
 * last place unless the calculation is ill-conditioned there. Underflow is not modelled. */
#pragma once

#include <float.h>
#include <math.h>

struct bounded {
    double value, error;
};

static inline struct bounded exact(double value) { return (struct bounded){value, 0}; }

/* One rounding to fp32, on top of the error that came with the operands. */
static inline struct bounded after_rounding(double value, double inherited) {
    return (struct bounded){value, inherited + fabs(value) * FLT_EPSILON / 2};
}

/* A coefficient that is worked out in double and then rounded. */
static inline struct bounded constant(double value) { return after_rounding(value, 0); }

static inline struct bounded negated(struct bounded a) {
    return (struct bounded){-a.value, a.error};
}

static inline struct bounded plus(struct bounded a, struct bounded b) {
    return after_rounding(a.value + b.value, a.error + b.error);
}

static inline struct bounded minus(struct bounded a, struct bounded b) {
    return plus(a, negated(b));
}

static inline struct bounded times(struct bounded a, struct bounded b) {
    return after_rounding(a.value * b.value, fabs(a.value) * b.error + fabs(b.value) * a.error);
}

static inline struct bounded scaled(double factor, struct bounded a) {
    return times(constant(factor), a);
}

static inline struct bounded over(struct bounded a, struct bounded b) {
    const double value = a.value / b.value;
    return after_rounding(value, (a.error + fabs(value) * b.error) / fabs(b.value));
}

static inline struct bounded root(struct bounded a) {
    return after_rounding(sqrt(a.value), sqrt(a.value) - sqrt(fmax(a.value - a.error, 0)));
}

static inline struct bounded larger(struct bounded a, struct bounded b) {
    return (struct bounded){fmax(a.value, b.value), fmax(a.error, b.error)};
}

/* Within its error of zero, a number may have either sign. */
static inline struct bounded sign_of(struct bounded a) {
    return (struct bounded){(a.value > 0) - (a.value < 0), fabs(a.value) < a.error ? 2 : 0};
}
