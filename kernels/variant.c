/* The loops, compiled once per instruction set with VEC_TARGET and VARIANT set by the build. */
#include "kernels/variant.h"

#include "kernels/elements.h"
#include "kernels/rules/list.h"

typedef vf rule_body(const struct coefficients *, vf weight, vf gradient, vf *slots);

/* Calls `function` with `dtype` as a constant first argument. */
#define WITH_DTYPE(dtype, function, ...)                                                           \
    ((dtype) == DTYPE_F32    ? function(DTYPE_F32, __VA_ARGS__)                                    \
     : (dtype) == DTYPE_BF16 ? function(DTYPE_BF16, __VA_ARGS__)                                   \
                             : function(DTYPE_F16, __VA_ARGS__))

#define FOR_EACH_SLOT _Pragma("GCC unroll 4") for (unsigned s = 0; s < RULE_MAX_SLOTS; s++)

/* The whole step in one pass: unscale, clip, rule, cast. `u` is a copy, which no store can alias,
 * so it stays in registers. */
VEC_INLINE void update_loop(enum dtype gradient_dtype, enum dtype dtype, rule_body *apply,
                            const struct update u, size_t begin, size_t end) {
    const unsigned used = u.coefficients.slots;
    const vf factor = v_set(u.coefficients.maximize ? -u.factor : u.factor);
    for (size_t i = begin; i < end; i += VEC_WIDTH) {
        const vf gradient = load_gradient(gradient_dtype, &u.gradient, i) * factor;
        vf weight = load_master(dtype, u.weights, u.master, i);
        vf slots[RULE_MAX_SLOTS];
        FOR_EACH_SLOT slots[s] = used >> s & 1 ? v_load(u.slots[s] + i) : v_set(0);

        weight = apply(&u.coefficients, weight, gradient, slots);

        _Static_assert(RULE_MAX_SLOTS == 3, "this test covers the weight and three slots");
        if (__builtin_expect(v_any_nan(weight, slots[0], slots[1], slots[2]), 0)) {
            weight = canonical(weight);
            FOR_EACH_SLOT slots[s] = canonical(slots[s]);
        }
        store_master(dtype, u.weights, u.master, i, weight);
        FOR_EACH_SLOT {
            if (used >> s & 1)
                v_store(u.slots[s] + i, slots[s]);
        }
    }
}

/* A core's vector units are nearly as busy as its memory, so Adam's usual case gets a loop of its
 * own, in which the compiler knows the options and drops their tests. */
VEC_INLINE void update_weights(enum dtype dtype, rule_body *apply, const struct update *update,
                               size_t begin, size_t end) {
    const struct update u = *update;
    if (VEC_WIDTH > 1 && u.gradient.dtype == dtype && u.gradient.values &&
        !u.gradient.accumulated && u.coefficients.slots == 3)
        update_loop(dtype, dtype, apply, u, begin, end);
    else
        WITH_DTYPE(u.gradient.dtype, update_loop, dtype, apply, u, begin, end);
}

#define DEFINE_UPDATE(name, body)                                                                  \
    static void update_##name(const struct update *update, size_t begin, size_t end) {             \
        WITH_DTYPE(update->dtype, update_weights, body##_apply, update, begin, end);               \
    }
FOR_EACH_RULE(DEFINE_UPDATE)

VEC_INLINE void accumulate_loop(enum dtype dtype, struct gradient gradient, float *sum,
                                size_t begin, size_t end) {
    for (size_t i = begin; i < end; i += VEC_WIDTH)
        v_store(sum + i, canonical(load_gradient(dtype, &gradient, i)));
}

static void accumulate(const struct gradient *gradient, float *sum, size_t begin, size_t end) {
    WITH_DTYPE(gradient->dtype, accumulate_loop, *gradient, sum, begin, end);
}

VEC_INLINE void sum_squares_loop(enum dtype dtype, struct gradient gradient, float *lanes,
                                 size_t begin, size_t end) {
    enum { VECTORS = SUM_LANES / VEC_WIDTH };
    vf sums[VECTORS];
    for (size_t v = 0; v < VECTORS; v++)
        sums[v] = v_load(lanes + v * VEC_WIDTH);
    for (size_t i = begin; i < end; i += SUM_LANES) {
#pragma GCC unroll 16
        for (size_t v = 0; v < VECTORS; v++) {
            if (VEC_WIDTH == 1 && i + v >= end)
                break;
            const vf value = load_gradient(dtype, &gradient, i + v * VEC_WIDTH);
            sums[v] = v_fma(value, value, sums[v]);
        }
    }
    for (size_t v = 0; v < VECTORS; v++)
        v_store(lanes + v * VEC_WIDTH, sums[v]);
}

static void sum_squares(const struct gradient *gradient, float *lanes, size_t begin, size_t end) {
    WITH_DTYPE(gradient->dtype, sum_squares_loop, *gradient, lanes, begin, end);
}

#define ROW(name, body) update_##name,
static void (*const updates[])(const struct update *, size_t, size_t) = {FOR_EACH_RULE(ROW)};

const struct variant VARIANT = {VEC_WIDTH, updates, accumulate, sum_squares};
