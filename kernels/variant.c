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

/* The whole step in one pass: unscale, clip, rule, cast. */
VEC_INLINE void update_loop(enum dtype gradient_dtype, enum dtype dtype, rule_body *apply,
                            const struct update *update, size_t begin, size_t end) {
    const struct update u = *update; /* a copy that no store can alias stays in registers */
    for (size_t i = begin; i < end; i += VEC_WIDTH) {
        const vf gradient = load_gradient(gradient_dtype, &u.gradient, i) * v_set(u.factor);
        const vf weight = load_master(dtype, u.weights, u.master, i);
        vf slots[RULE_MAX_SLOTS];
#pragma GCC unroll RULE_MAX_SLOTS
        for (unsigned s = 0; s < RULE_MAX_SLOTS; s++)
            slots[s] = u.coefficients.slots >> s & 1 ? v_load(u.slots[s] + i) : v_set(0);
        store_master(dtype, u.weights, u.master, i,
                     apply(&u.coefficients, weight, gradient, slots));
#pragma GCC unroll RULE_MAX_SLOTS
        for (unsigned s = 0; s < RULE_MAX_SLOTS; s++)
            if (u.coefficients.slots >> s & 1)
                v_store(u.slots[s] + i, canonical(slots[s]));
    }
}

VEC_INLINE void update_weights(enum dtype dtype, rule_body *apply, const struct update *update,
                               size_t begin, size_t end) {
    WITH_DTYPE(update->gradient.dtype, update_loop, dtype, apply, update, begin, end);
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
