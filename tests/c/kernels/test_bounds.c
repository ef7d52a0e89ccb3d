/* Lengths, alignments and cuts: a call does all of its elements, and touches nothing else. */
#include "tests/c/kernels/testing.h"

/* Past two whole rounds of the widest loop, that of kernel_sum_squares. */
enum { MAX_LENGTH = 130 };

static void apply_range(struct tensor *t, enum isa isa, uint64_t step, size_t begin, size_t end) {
    const struct gradient gradient = tensor_gradient(t, begin);
    kernel_accumulate(isa, &gradient, t->sum + begin, end - begin);
    tensor_update_range(t, isa, step, begin, end);
}

/* Under AddressSanitizer this also finds reads past the end. */
TEST(every_length_and_alignment_gives_the_bits_of_scalar) {
    unsigned combination = 0;
    for (const struct recipe *recipe = full_recipes; recipe->rule; recipe++) {
        for (size_t count = 1; count <= MAX_LENGTH; count++) {
            /* Each weight dtype at each length, while the kinds of gradient take turns. */
            for (int turn = 0; turn < DTYPE_COUNT; turn++) {
                struct tensor_spec spec = with_combination(
                    (struct tensor_spec){.recipe = recipe, .count = count, .seed = count},
                    combination++ % COMBINATIONS);
                const uint64_t expected = tensor_exercise(spec, ISA_SCALAR);
                spec.misalignment = combination % 17;
                FOR_EACH_ISA(isa) {
                    if (tensor_exercise(spec, isa) != expected)
                        fail_msg("%s on %s", spec_label(&spec), isa_name(isa));
                }
            }
        }
    }
}

static void check_window(const struct tensor *before, const struct tensor *after, enum isa isa,
                         size_t begin, size_t end) {
    const size_t count = before->spec.count;
    struct tensor t = tensor_new(before->spec);
    apply_range(&t, isa, 1, begin, end);
    if (tensor_hash(&t, 0, begin) != tensor_hash(before, 0, begin) ||
        tensor_hash(&t, begin, end) != tensor_hash(after, begin, end) ||
        tensor_hash(&t, end, count) != tensor_hash(before, end, count))
        fail_msg("%s on %s: [%zu, %zu)", spec_label(&t.spec), isa_name(isa), begin, end);
    tensor_free(&t);
}

TEST(a_call_changes_its_own_elements_only) {
    for (unsigned c = 0; c < COMBINATIONS; c++) {
        const struct tensor_spec spec = with_combination(
            (struct tensor_spec){.recipe = full_recipes, .count = MAX_LENGTH + 32, .seed = c}, c);
        struct tensor before = tensor_new(spec);
        struct tensor after = tensor_new(spec);
        apply_range(&after, ISA_SCALAR, 1, 0, spec.count);
        for (size_t i = 0; i < spec.count; i++)
            assert_int_not_equal(tensor_hash(&before, i, i + 1), tensor_hash(&after, i, i + 1));
        for (size_t length = 0; length <= MAX_LENGTH; length++) {
            const size_t begin = (length + c) % 16;
            FOR_EACH_ISA(isa) { check_window(&before, &after, isa, begin, begin + length); }
        }
        tensor_free(&before);
        tensor_free(&after);
    }
}

static void check_cuts(struct tensor_spec spec, enum isa isa, uint64_t *random) {
    struct tensor whole = tensor_new(spec);
    struct tensor cut = tensor_new(spec);
    for (uint64_t step = 1; step <= 2; step++) {
        apply_range(&whole, isa, step, 0, spec.count);
        /* From the back, so that the order of the calls differs too. */
        for (size_t end = spec.count; end > 0;) {
            const size_t length = random_below(random, 70);
            const size_t begin = length < end ? end - length : 0;
            apply_range(&cut, isa, step, begin, end);
            end = begin;
        }
        if (tensor_hash(&cut, 0, spec.count) != tensor_hash(&whole, 0, spec.count))
            fail_msg("%s on %s", spec_label(&spec), isa_name(isa));
    }
    tensor_free(&whole);
    tensor_free(&cut);
}

TEST(any_cut_into_calls_gives_the_same_bits) {
    uint64_t random = 1;
    for (const struct recipe *recipe = full_recipes; recipe->rule; recipe++) {
        for (unsigned c = 0; c < COMBINATIONS; c++) {
            const struct tensor_spec spec = with_combination(
                (struct tensor_spec){.recipe = recipe, .mix = MIX_WILD, .count = 501, .seed = c},
                c);
            FOR_EACH_ISA(isa) { check_cuts(spec, isa, &random); }
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_length_and_alignment_gives_the_bits_of_scalar),
        cmocka_unit_test(a_call_changes_its_own_elements_only),
        cmocka_unit_test(any_cut_into_calls_gives_the_same_bits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
