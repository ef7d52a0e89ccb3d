/* 16-bit weights and their fp32 masters. */
#include <math.h>

#include "tests/c/kernels/testing.h"

enum { COUNT = 83, PATTERNS = 1 << 16 };

static const enum dtype narrow_dtypes[] = {DTYPE_BF16, DTYPE_F16};

/* The weight becomes `weight - gradient`, so a test can put any value through the store. */
static const struct recipe subtract = {"sgd", {{"lr", 1}}};

static struct tensor subtractor(enum dtype dtype, size_t count) {
    return tensor_new((struct tensor_spec){.recipe = &subtract, .dtype = dtype, .count = count});
}

static void fill(enum dtype dtype, void *array, size_t count, float value) {
    for (size_t i = 0; i < count; i++)
        element_set(dtype, array, i, value);
}

static bool same(float a, float b) { return isnan(a) ? isnan(b) : float_bits(a) == float_bits(b); }

static void check_element(const struct tensor *t, size_t i, float master, float weight) {
    const float stored = element_get(t->spec.dtype, t->weights, i);
    if (!same(tensor_master(t, i), master) || !same(stored, weight))
        fail_msg("%s: element %zu has master %a and weight %a, not %a and %a", spec_label(&t->spec),
                 i, tensor_master(t, i), stored, master, weight);
}

static void check_follows_fp32(const struct recipe *recipe, enum dtype dtype, enum isa isa) {
    struct tensor narrow =
        tensor_new((struct tensor_spec){.recipe = recipe, .dtype = dtype, .count = COUNT});
    struct tensor wide = tensor_new((struct tensor_spec){.recipe = recipe, .count = COUNT});
    for (size_t i = 0; i < COUNT; i++)
        element_set(DTYPE_F32, wide.weights, i, element_get(dtype, narrow.weights, i));
    wide.random = narrow.random;
    for (uint64_t step = 1; step <= 20; step++) {
        tensor_next_gradient(&narrow);
        tensor_next_gradient(&wide);
        tensor_update(&narrow, isa, step);
        tensor_update(&wide, isa, step);
        for (size_t i = 0; i < COUNT; i++) {
            const float expected = tensor_master(&wide, i);
            check_element(&narrow, i, expected, rounded_to(dtype, expected));
        }
    }
    tensor_free(&narrow);
    tensor_free(&wide);
}

TEST(the_master_is_exactly_the_weight_of_an_fp32_run) {
    for (const struct recipe *recipe = recipes; recipe->rule; recipe++)
        for (size_t d = 0; d < LENGTH(narrow_dtypes); d++)
            FOR_EACH_ISA(isa) { check_follows_fp32(recipe, narrow_dtypes[d], isa); }
}

struct rounding {
    float master, weight;
};

/* Stores each master, and then loads and stores it once more, which must change nothing. */
static void check_roundings(enum dtype dtype, const struct rounding *cases, size_t count) {
    FOR_EACH_ISA(isa) {
        struct tensor t = subtractor(dtype, count);
        fill(dtype, t.weights, count, 0);
        for (size_t i = 0; i < count; i++)
            element_set(DTYPE_F32, t.values, i, -cases[i].master);
        for (uint64_t step = 1; step <= 2; step++) {
            tensor_update(&t, isa, step);
            for (size_t i = 0; i < count; i++)
                check_element(&t, i, cases[i].master, cases[i].weight);
            fill(DTYPE_F32, t.values, count, 0);
        }
        tensor_free(&t);
    }
}

/* Every finite value of `dtype`, the midpoint above it, and the floats on both sides of that. The
 * expected weights come from the order of the values, not from a conversion. */
static void check_every_midpoint(enum dtype dtype, bool ties_to_even) {
    static struct rounding cases[4 * PATTERNS];
    size_t count = 0;
    for (unsigned bits = 0; bits < PATTERNS; bits++) {
        const uint16_t around[] = {(uint16_t)(bits - 1), (uint16_t)bits, (uint16_t)(bits + 1)};
        const float inner = element_get(dtype, around, 1);
        const float outer = element_get(dtype, around, 2);
        if (!isfinite(inner))
            continue;
        const float gap = isinf(outer) ? inner - element_get(dtype, around, 0) : outer - inner;
        const float middle = inner + gap / 2;
        if (inner != 0) /* 0 - 0 is never -0 */
            cases[count++] = (struct rounding){inner, inner};
        cases[count++] = (struct rounding){nextafterf(middle, inner), inner};
        cases[count++] = (struct rounding){middle, ties_to_even && bits % 2 == 0 ? inner : outer};
        cases[count++] = (struct rounding){nextafterf(middle, outer), outer};
    }
    assert_true(count > (size_t)3 * PATTERNS);
    check_roundings(dtype, cases, count);
}

TEST(bf16_rounds_to_nearest_with_ties_away_from_zero) { check_every_midpoint(DTYPE_BF16, false); }
TEST(fp16_rounds_to_nearest_with_ties_to_even) { check_every_midpoint(DTYPE_F16, true); }

TEST(values_out_of_range_keep_their_master) {
    static const float values[] = {0x1p-149F, 0x1p-30F, 65536, 1e30F, 0x1.fffffep127F, NAN};
    for (size_t d = 0; d < LENGTH(narrow_dtypes); d++) {
        struct rounding cases[COUNT];
        for (size_t i = 0; i < COUNT; i++) {
            const float value = (i % 2 ? -1.0F : 1.0F) * values[i / 2 % LENGTH(values)];
            cases[i] = (struct rounding){value, rounded_to(narrow_dtypes[d], value)};
        }
        check_roundings(narrow_dtypes[d], cases, COUNT);
    }
}

TEST(updates_too_small_for_the_weight_add_up) {
    const float update = 0x1p-16F;
    for (size_t d = 0; d < LENGTH(narrow_dtypes); d++) {
        const enum dtype dtype = narrow_dtypes[d];
        assert_true(rounded_to(dtype, 1 - update) == 1);
        FOR_EACH_ISA(isa) {
            struct tensor t = subtractor(dtype, COUNT);
            fill(dtype, t.weights, COUNT, 1);
            fill(DTYPE_F32, t.values, COUNT, update);
            for (uint64_t step = 1; step <= 1024; step++)
                tensor_update(&t, isa, step);
            for (size_t i = 0; i < COUNT; i++)
                check_element(&t, i, 1 - 1024 * update, 1 - 1024 * update);
            tensor_free(&t);
        }
    }
}

/* Leaves `old` in every master, overwrites the weights with every bit pattern, and takes a step of
 * zero. */
static void check_overwrite(enum dtype dtype, enum isa isa, float old) {
    struct tensor t = subtractor(dtype, PATTERNS);
    fill(dtype, t.weights, PATTERNS, 0);
    fill(DTYPE_F32, t.values, PATTERNS, -old);
    tensor_update(&t, isa, 1);
    check_element(&t, 0, old, rounded_to(dtype, old));
    for (size_t i = 0; i < PATTERNS; i++)
        ((uint16_t *)t.weights)[i] = (uint16_t)i;
    fill(DTYPE_F32, t.values, PATTERNS, 0);
    tensor_update(&t, isa, 2);
    for (size_t i = 0; i < PATTERNS; i++) {
        const uint16_t bits = (uint16_t)i;
        const float written = element_get(dtype, &bits, 0);
        const float weight = element_get(dtype, t.weights, i);
        const bool kept = isfinite(written) ? weight == written && !isnan(tensor_master(&t, i))
                                            : !isfinite(weight);
        if (!kept)
            fail_msg("%s on %s: %a, written over %a, became %a", spec_label(&t.spec), isa_name(isa),
                     written, old, weight);
    }
    tensor_free(&t);
}

TEST(an_overwritten_weight_is_not_undone) {
    /* In bf16 these leave the remainders 0, -1, -32768 and 32767. */
    static const uint32_t olds[] = {0, 0x3f7fffff, 0xbf808000, 0x3f807fff};
    for (size_t d = 0; d < LENGTH(narrow_dtypes); d++)
        for (size_t i = 0; i < LENGTH(olds); i++)
            FOR_EACH_ISA(isa) { check_overwrite(narrow_dtypes[d], isa, bits_float(olds[i])); }
}

TEST(an_overwritten_weight_recovers_from_nan) {
    for (size_t d = 0; d < LENGTH(narrow_dtypes); d++)
        FOR_EACH_ISA(isa) { check_overwrite(narrow_dtypes[d], isa, NAN); }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_master_is_exactly_the_weight_of_an_fp32_run),
        cmocka_unit_test(bf16_rounds_to_nearest_with_ties_away_from_zero),
        cmocka_unit_test(fp16_rounds_to_nearest_with_ties_to_even),
        cmocka_unit_test(values_out_of_range_keep_their_master),
        cmocka_unit_test(updates_too_small_for_the_weight_add_up),
        cmocka_unit_test(an_overwritten_weight_is_not_undone),
        cmocka_unit_test(an_overwritten_weight_recovers_from_nan),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
