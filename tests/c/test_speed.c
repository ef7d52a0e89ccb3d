/* The sizes of shards, on made-up speeds. */
#include "daemon/runner/team/speed.h"
#include "tests/c/testing.h"

enum { NEW = 1, OLD };

struct node {
    struct speed speed;
    double weight;
};

static void expect_weights(const struct node *nodes, uint32_t count) {
    struct speed all[8];
    for (uint32_t i = 0; i < count; i++)
        all[i] = nodes[i].speed;
    for (uint32_t i = 0; i < count; i++)
        assert_float_equal(speed_weight(all, count, i), nodes[i].weight, 1e-6);
}

TEST(a_disturbed_trial_does_not_shrink_a_shard) {
    const struct node nodes[] = {{{53, NEW}, 1}, {{100, NEW}, 1}, {{34, NEW}, 1}};
    expect_weights(nodes, COUNT_OF(nodes));
}

TEST(a_slower_kind_gets_less_and_all_of_it_the_same) {
    const struct node nodes[] = {
        {{60, NEW}, 1}, {{100, NEW}, 1}, {{60, OLD}, 0.6}, {{35, OLD}, 0.6}};
    expect_weights(nodes, COUNT_OF(nodes));
}

TEST(a_node_far_below_its_kind_gets_less) {
    const struct node nodes[] = {{{100, NEW}, 1}, {{30, NEW}, 0.3}, {{1, NEW}, 0.25}};
    expect_weights(nodes, COUNT_OF(nodes));
}

TEST(kinds_that_are_about_as_fast_are_equal) {
    const struct node nodes[] = {{{100, NEW}, 1}, {{67, OLD}, 1}};
    expect_weights(nodes, COUNT_OF(nodes));
}

TEST(without_a_trial_all_are_equal) {
    const struct node nodes[] = {{{0, 0}, 1}, {{0, 0}, 1}};
    expect_weights(nodes, COUNT_OF(nodes));
}

static uint64_t kind_of(enum isa isa, struct workers *workers) {
    const struct speed speed = speed_try(rule_find("sgd"), isa, workers);
    assert_true(speed.rate > 0);
    return speed.kind;
}

TEST(other_threads_or_instructions_make_another_kind) {
    static struct job_control control;
    static struct workers one;
    static struct workers two;
    gradd_error error;
    assert_ok(workers_start(&one, 1, &control, &error));
    assert_ok(workers_start(&two, 2, &control, &error));
    const uint64_t kind = kind_of(ISA_SCALAR, &one);
    assert_int_not_equal(kind_of(ISA_SCALAR, &two), kind);
    for (enum isa isa = 0; isa < ISA_COUNT; isa++)
        if (isa_supported(isa))
            assert_int_equal(kind_of(isa, &one) == kind, isa == ISA_SCALAR);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_disturbed_trial_does_not_shrink_a_shard),
        cmocka_unit_test(a_slower_kind_gets_less_and_all_of_it_the_same),
        cmocka_unit_test(a_node_far_below_its_kind_gets_less),
        cmocka_unit_test(kinds_that_are_about_as_fast_are_equal),
        cmocka_unit_test(without_a_trial_all_are_equal),
        cmocka_unit_test(other_threads_or_instructions_make_another_kind),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
