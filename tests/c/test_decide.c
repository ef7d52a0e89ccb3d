/* The decision of a step: clipping, loss scaling and accumulation windows. */
#include <math.h>

#include "daemon/runner/decide.h"
#include "tests/c/testing.h"

static struct step_inputs job_with(double loss_scale, uint64_t window) {
    const double first = loss_scale > 0 ? loss_scale : loss_scale == LOSS_SCALE_NONE ? 1 : 1024;
    return (struct step_inputs){{.loss_scale = loss_scale, .accumulation_steps = window},
                                .before = {.loss_scale = first}};
}

static struct decision advance(struct step_inputs *inputs, double sum_squares) {
    const struct decision decision = decide(inputs, sum_squares);
    inputs->before = decision.after;
    return decision;
}

TEST(a_plain_step_never_looks_at_the_norm) {
    const struct step_inputs inputs = job_with(LOSS_SCALE_NONE, 1);
    assert_false(decide_needs_norm(&inputs));
    const struct decision decision = decide(&inputs, NAN);
    assert_int_equal(decision.action, STEP_UPDATE);
    assert_false(decision.inspected);
    assert_true(decision.factor == 1 && decision.unscale == 1);
    assert_int_equal(decision.after.completed_steps, 1);
    assert_int_equal(decision.after.completed_updates, 1);
}

TEST(clipping_only_scales_down) {
    struct step_inputs inputs = job_with(LOSS_SCALE_NONE, 1);
    inputs.request.max_grad_norm = 2;
    const struct decision clipped = decide(&inputs, 25);
    assert_true(clipped.inspected && clipped.grad_norm == 5);
    assert_true(clipped.factor == (float)(2 / (5 + 1e-6)));
    assert_true(decide(&inputs, 1).factor == 1);
    assert_true(decide(&inputs, 0).factor == 1);
    inputs.request.max_grad_norm = INFINITY;
    assert_true(decide(&inputs, 1e300).factor == 1);
}

TEST(a_norm_that_is_not_finite_skips_the_update) {
    struct step_inputs inputs[] = {job_with(LOSS_SCALE_NONE, 1), job_with(8, 1)};
    inputs[0].request.max_grad_norm = INFINITY;
    for (size_t i = 0; i < COUNT_OF(inputs); i++) {
        assert_int_equal(advance(&inputs[i], NAN).action, STEP_SKIP);
        assert_int_equal(advance(&inputs[i], INFINITY).action, STEP_SKIP);
        assert_int_equal(inputs[i].before.completed_steps, 2);
        assert_int_equal(inputs[i].before.completed_updates, 0);
    }
    assert_true(inputs[1].before.loss_scale == 8);
}

TEST(both_loss_scales_are_divided_out) {
    struct step_inputs inputs = job_with(8, 1);
    inputs.request.gradient_scale = 4;
    assert_true(decide_unscale(&inputs) == 1.0F / 32);
    inputs.before.loss_scale = inputs.request.gradient_scale = MOST_LOSS_SCALE;
    assert_true(isnormal(decide_unscale(&inputs)));
    inputs.before.loss_scale = inputs.request.gradient_scale = LEAST_LOSS_SCALE;
    assert_true(isnormal(decide_unscale(&inputs)));
}

TEST(a_dynamic_scale_halves_at_once_and_doubles_after_2000_good_updates) {
    struct step_inputs inputs = job_with(LOSS_SCALE_DYNAMIC, 1);
    advance(&inputs, 1);
    assert_true(advance(&inputs, INFINITY).unscale == 1.0F / 1024);
    for (int i = 0; i < 2000; i++) {
        assert_true(inputs.before.loss_scale == 512);
        assert_int_equal(inputs.before.good_updates, i);
        advance(&inputs, 1);
    }
    assert_true(inputs.before.loss_scale == 1024);
    assert_int_equal(inputs.before.good_updates, 0);
}

TEST(a_dynamic_scale_stays_in_bounds) {
    struct step_inputs inputs = job_with(LOSS_SCALE_DYNAMIC, 1);
    for (int i = 0; i < 100; i++)
        advance(&inputs, NAN);
    assert_true(inputs.before.loss_scale == LEAST_LOSS_SCALE);
    for (int i = 0; i < 130 * 2000; i++)
        advance(&inputs, 1);
    assert_true(inputs.before.loss_scale == MOST_LOSS_SCALE);
}

TEST(a_window_ends_in_one_averaged_update) {
    struct step_inputs inputs = job_with(LOSS_SCALE_NONE, 4);
    inputs.request.max_grad_norm = 3;
    for (int step = 1; step <= 8; step++) {
        assert_int_equal(decide_needs_norm(&inputs), step % 4 == 0);
        const struct decision decision = advance(&inputs, 64);
        assert_int_equal(decision.action, step % 4 ? STEP_ACCUMULATE : STEP_UPDATE);
        assert_int_equal(decision.after.accumulated_steps, step % 4);
        assert_int_equal(decision.after.completed_updates, step / 4);
        assert_true(step % 4 || (decision.grad_norm == 2 && decision.factor == 0.25F));
    }
}

TEST(an_overflow_skips_its_own_window_only) {
    for (int overflow_at = 0; overflow_at < 3; overflow_at++) {
        struct step_inputs inputs = job_with(LOSS_SCALE_DYNAMIC, 3);
        for (int step = 0; step < 6; step++) {
            inputs.request.overflow = step == overflow_at;
            const enum step_action at_end = step == 2 ? STEP_SKIP : STEP_UPDATE;
            assert_int_equal(advance(&inputs, 1).action, step % 3 == 2 ? at_end : STEP_ACCUMULATE);
            assert_true(inputs.before.loss_scale == (step < 2 ? 1024 : 512));
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_plain_step_never_looks_at_the_norm),
        cmocka_unit_test(clipping_only_scales_down),
        cmocka_unit_test(a_norm_that_is_not_finite_skips_the_update),
        cmocka_unit_test(both_loss_scales_are_divided_out),
        cmocka_unit_test(a_dynamic_scale_halves_at_once_and_doubles_after_2000_good_updates),
        cmocka_unit_test(a_dynamic_scale_stays_in_bounds),
        cmocka_unit_test(a_window_ends_in_one_averaged_update),
        cmocka_unit_test(an_overflow_skips_its_own_window_only),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
