/* The automatic balance, on made-up times. */
#include <math.h>

#include "daemon/memory/balance.h"
#include "tests/c/testing.h"

struct machine {
    double gpu_whole, cpu_whole; /* seconds for all of the update */
    double segments;
    double most; /* the share that has room on the GPU */
};

/* Returns how often the state has moved. Times vary by 4%, and every third step is disturbed. */
static unsigned run(struct balance *balance, struct machine machine, unsigned steps) {
    unsigned moves = 0;
    double last = NAN;
    for (unsigned i = 0; i < steps; i++) {
        const double share =
            fmin(round(balance->share * machine.segments) / machine.segments, machine.most);
        moves += i && share != last;
        last = share;
        balance_observe(balance, share, 1 / machine.segments,
                        share * machine.gpu_whole * (i % 3 ? 1 + 0.01 * (i % 5) : 50),
                        (1 - share) * machine.cpu_whole * (1 + 0.01 * (i % 7 % 5)));
    }
    return moves;
}

TEST(a_fast_gpu_tries_the_cpu_once_and_keeps_the_work) {
    struct balance balance = BALANCE_START;
    assert_int_equal(run(&balance, (struct machine){0.01, 0.3, 256, 1}, 200), 2);
    assert_true(balance.share == 1);
}

TEST(a_short_step_or_a_few_segments_are_never_split) {
    struct balance balance = BALANCE_START;
    assert_int_equal(run(&balance, (struct machine){5e-4, 1e-6, 256, 1}, 200), 0);
    assert_int_equal(run(&balance, (struct machine){1, 1e-6, 3, 1}, 200), 0);
    assert_true(balance.share == 1);
}

TEST(a_slow_gpu_shares_so_that_both_finish_together) {
    static const double cpu_seconds[] = {0.4, 0.1, 0.025, 1e-6};
    for (size_t i = 0; i < COUNT_OF(cpu_seconds); i++) {
        struct balance balance = BALANCE_START;
        const double cpu = cpu_seconds[i];
        assert_int_equal(run(&balance, (struct machine){0.1, cpu, 256, 1}, 200), 2);
        assert_true(fabs(balance.share - cpu / (0.1 + cpu)) < 0.02);
    }
}

TEST(coarse_segments_settle_too) {
    for (int segments = 4; segments < 12; segments++) {
        for (int cpu = 1; cpu < 120; cpu++) {
            struct balance balance = BALANCE_START;
            assert_true(run(&balance, (struct machine){0.1, cpu * 0.01, segments, 1}, 400) <= 3);
        }
    }
}

TEST(work_returns_when_the_gpu_speeds_up) {
    struct balance balance = BALANCE_START;
    run(&balance, (struct machine){0.1, 0.1, 256, 1}, 20);
    assert_int_equal(run(&balance, (struct machine){0.002, 0.1, 256, 1}, 20), 1);
    assert_true(balance.share == 1);
}

TEST(a_gpu_that_is_only_full_is_still_wanted) {
    for (int quarters = 0; quarters < 4; quarters++) {
        struct balance balance = BALANCE_START;
        assert_int_equal(run(&balance, (struct machine){0.01, 0.3, 256, quarters / 4.0}, 40), 0);
        assert_true(balance.share == 1);
    }
}

/* A runner is trusted no more than its job's owner. */
TEST(any_times_give_a_share) {
    static const double times[] = {0, -1, 1, 1e308, INFINITY, -INFINITY, NAN};
    for (size_t i = 0; i < COUNT_OF(times) * COUNT_OF(times); i++) {
        struct balance balance = BALANCE_START;
        for (int step = 0; step < 8; step++) {
            balance_observe(&balance, 0.5, 0.01, times[i / COUNT_OF(times)],
                            times[i % COUNT_OF(times)]);
            assert_true(balance.share >= 0 && balance.share <= 1);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_fast_gpu_tries_the_cpu_once_and_keeps_the_work),
        cmocka_unit_test(a_short_step_or_a_few_segments_are_never_split),
        cmocka_unit_test(a_slow_gpu_shares_so_that_both_finish_together),
        cmocka_unit_test(coarse_segments_settle_too),
        cmocka_unit_test(work_returns_when_the_gpu_speeds_up),
        cmocka_unit_test(a_gpu_that_is_only_full_is_still_wanted),
        cmocka_unit_test(any_times_give_a_share),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
