/* How many segments are resident. */
#include "daemon/memory/placement.h"
#include "tests/c/testing.h"

/* Each takes 10 bytes of the device, or 20 of the host. */
static const struct costs before[] = {
    {0, 0, 0}, {10, 20, 100}, {20, 40, 200}, {30, 60, 300}, {40, 80, 1000}};

static struct placement_inputs roomy(void) {
    return (struct placement_inputs){before,
                                     4,
                                     .wanted = 4,
                                     .may_offload = true,
                                     .host_room = 80,
                                     .device_room = 40,
                                     .comfortable_room = 40};
}

static void assert_goal(struct placement_inputs inputs, uint32_t resident, uint32_t needed) {
    const struct placement_goal goal = placement_choose(&inputs);
    assert_true(goal.fits);
    assert_int_equal(goal.resident, resident);
    assert_int_equal(goal.needed, needed);
}

TEST(what_is_wanted_is_resident_as_far_as_there_is_room) {
    struct placement_inputs inputs = roomy();
    assert_goal(inputs, 4, 0);
    inputs.comfortable_room = 39;
    assert_goal(inputs, 3, 0);
    inputs.resident = 4;
    inputs.wanted = 1;
    assert_goal(inputs, 1, 0);
    inputs.comfortable_room = -5;
    assert_goal(inputs, 0, 0);
}

TEST(state_leaves_at_the_threshold_and_comes_back_beyond_the_margin) {
    static const struct {
        int64_t room;
        uint32_t resident;
    } walk[] = {{40, 4}, {39, 3}, {40, 3}, {44, 3}, {30, 3}, {45, 4}, {40, 4}, {9, 0}, {25, 2}};
    struct placement_inputs inputs = roomy();
    inputs.resident = 4;
    inputs.margin = 5;
    for (size_t i = 0; i < COUNT_OF(walk); i++) {
        inputs.comfortable_room = walk[i].room;
        assert_goal(inputs, walk[i].resident, 0);
        inputs.resident = walk[i].resident;
    }
}

TEST(what_the_host_cannot_take_is_resident_above_the_threshold) {
    struct placement_inputs inputs = roomy();
    inputs.wanted = 0;
    inputs.comfortable_room = 0;
    inputs.host_room = 59;
    inputs.device_room = 20;
    assert_goal(inputs, 2, 2);
    inputs.device_room = 19;
    assert_false(placement_choose(&inputs).fits);
    inputs.host_room = 60;
    assert_goal(inputs, 1, 1);
}

TEST(without_offloading_it_is_all_or_nothing) {
    struct placement_inputs inputs = roomy();
    inputs.may_offload = false;
    inputs.wanted = 1;
    inputs.comfortable_room = 0;
    assert_goal(inputs, 4, 4);
    inputs.device_room = 39;
    assert_false(placement_choose(&inputs).fits);
}

TEST(a_share_is_of_elements_and_takes_the_nearest_boundary) {
    static const double shares[] = {0, 0.04, 0.06, 0.26, 0.64, 0.66, 1};
    static const uint32_t counts[] = {0, 0, 1, 3, 3, 4, 4};
    for (size_t i = 0; i < COUNT_OF(shares); i++)
        assert_int_equal(placement_for_share(before, 4, shares[i]), counts[i]);
    assert_int_equal(placement_for_share(before, 0, 1), 0);
    const struct costs with_empty_ones[] = {{0}, {0}, {.elements = 5}, {.elements = 5}};
    assert_int_equal(placement_for_share(with_empty_ones, 3, 1), 3);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(what_is_wanted_is_resident_as_far_as_there_is_room),
        cmocka_unit_test(state_leaves_at_the_threshold_and_comes_back_beyond_the_margin),
        cmocka_unit_test(what_the_host_cannot_take_is_resident_above_the_threshold),
        cmocka_unit_test(without_offloading_it_is_all_or_nothing),
        cmocka_unit_test(a_share_is_of_elements_and_takes_the_nearest_boundary),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
