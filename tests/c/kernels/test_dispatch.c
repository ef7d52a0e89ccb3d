/* Choosing an instruction set, and that the choice changes no bit. test_isas.py does the same for
 * other processors. */
#include "tests/c/kernels/testing.h"

TEST(names_parse_back) {
    static const char *const names[ISA_COUNT] = {
        [ISA_SCALAR] = "scalar", [ISA_NEON] = "neon", [ISA_AVX2] = "avx2", [ISA_AVX512] = "avx512"};
    for (enum isa isa = 0; isa < ISA_COUNT; isa++) {
        enum isa parsed = ISA_COUNT;
        assert_string_equal(isa_name(isa), names[isa]);
        assert_true(isa_parse(names[isa], &parsed));
        assert_int_equal(parsed, isa);
    }
}

TEST(unknown_names_are_refused) {
    static const char *const names[] = {"", "avx", "avx5120", "AVX2", "scalar "};
    for (size_t i = 0; i < LENGTH(names); i++) {
        enum isa parsed = ISA_COUNT;
        assert_false(isa_parse(names[i], &parsed));
    }
}

TEST(best_is_the_widest_supported_under_the_cap) {
    assert_true(isa_supported(ISA_SCALAR));
    enum isa expected = ISA_SCALAR;
    for (enum isa cap = 0; cap < ISA_COUNT; cap++) {
        if (isa_supported(cap))
            expected = cap;
        assert_int_equal(isa_best(cap), expected);
    }
}

TEST(another_architectures_sets_are_unsupported) {
#if defined(__aarch64__)
    assert_true(isa_supported(ISA_NEON));
    assert_false(isa_supported(ISA_AVX2));
    assert_false(isa_supported(ISA_AVX512));
#else
    assert_false(isa_supported(ISA_NEON));
#endif
}

static void check_against_scalar(enum mix mix) {
    if (widest_isa() == ISA_SCALAR)
        skip();
    uint64_t seed = 0;
    for (const struct recipe *recipe = recipes; recipe->rule; recipe++) {
        for (unsigned c = 0; c < COMBINATIONS; c++) {
            const struct tensor_spec spec = with_combination(
                (struct tensor_spec){.recipe = recipe, .mix = mix, .count = 147, .seed = seed++},
                c);
            const uint64_t expected = tensor_exercise(spec, ISA_SCALAR);
            FOR_EACH_ISA(isa) {
                if (isa != ISA_SCALAR && tensor_exercise(spec, isa) != expected)
                    fail_msg("%s on %s", spec_label(&spec), isa_name(isa));
            }
        }
    }
}

TEST(ordinary_values_give_the_bits_of_scalar) { check_against_scalar(MIX_ORDINARY); }
TEST(subnormals_give_the_bits_of_scalar) { check_against_scalar(MIX_TINY); }
TEST(special_values_give_the_bits_of_scalar) { check_against_scalar(MIX_WILD); }

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(names_parse_back),
        cmocka_unit_test(unknown_names_are_refused),
        cmocka_unit_test(best_is_the_widest_supported_under_the_cap),
        cmocka_unit_test(another_architectures_sets_are_unsupported),
        cmocka_unit_test(ordinary_values_give_the_bits_of_scalar),
        cmocka_unit_test(subnormals_give_the_bits_of_scalar),
        cmocka_unit_test(special_values_give_the_bits_of_scalar),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
