/* How many pages go to which disk: properties of seeded, random jobs and nodes. */
#include <string.h>

#include "daemon/memory/spill.h"
#include "tests/c/testing.h"

enum { CASES = 20000 };

static uint64_t draw(uint64_t end) {
    static uint64_t state = 1;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (state >> 33) % end;
}

static struct spill_inputs any_inputs(void) {
    const uint64_t size = UINT64_C(4) << draw(12);
    struct spill_inputs inputs = {
        .state_pages = draw(size),
        .weight_pages = draw(size),
        .gradient_pages = draw(size),
        .room = draw(4 * size * PAGE_BYTES),
        .order = {2, 0, 3, 1},
    };
    inputs.bytes = (inputs.state_pages + inputs.weight_pages + inputs.gradient_pages) * PAGE_BYTES +
                   draw(4 * PAGE_BYTES);
    inputs.comfortable_room = inputs.room / 5 * 4;
    for (unsigned disk = 0; disk < MAX_DISKS; disk++)
        inputs.disk_room[disk] = draw(2) * draw(size);
    return inputs;
}

static void assert_sound(const struct spill_inputs *inputs, const struct spill *spill) {
    const uint64_t pages = spill_pages(spill);
    assert_true(pages <= inputs->state_pages + (spill->shelved ? inputs->weight_pages : 0));
    assert_in_range(spill->frames, min_u64(pages, spill->shelved ? SHELVED_FRAMES : LEAST_FRAMES),
                    MOST_FRAMES);
    for (unsigned disk = 0; disk < MAX_DISKS; disk++)
        assert_true(spill->pages[disk] <= inputs->disk_room[disk]);
}

/* By trying every number of pages. */
static bool can_fit(const struct spill_inputs *inputs) {
    uint64_t room = 0;
    for (unsigned disk = 0; disk < MAX_DISKS; disk++)
        room += inputs->disk_room[disk];
    for (uint64_t pages = 0; pages <= min_u64(room, inputs->state_pages); pages++)
        if (inputs->bytes - (pages - min_u64(pages, LEAST_FRAMES)) * PAGE_BYTES <= inputs->room)
            return true;
    return false;
}

TEST(a_job_fits_whenever_it_can_and_fills_the_best_disk_first) {
    for (int i = 0; i < CASES; i++) {
        const struct spill_inputs inputs = any_inputs();
        const struct spill spill = spill_for_training(&inputs, false);
        assert_sound(&inputs, &spill);
        assert_int_equal(spill_cost(&inputs, &spill) <= inputs.room, can_fit(&inputs));
        assert_true(inputs.bytes > inputs.room || spill_pages(&spill) == 0);
        for (unsigned later = 1; later < MAX_DISKS; later++)
            for (unsigned earlier = 0; earlier < later && spill.pages[inputs.order[later]];
                 earlier++)
                assert_int_equal(spill.pages[inputs.order[earlier]],
                                 inputs.disk_room[inputs.order[earlier]]);
    }
}

TEST(a_job_that_the_machine_barely_holds_leaves_it_some) {
    struct spill_inputs inputs = {.bytes = 900 * MIB,
                                  .state_pages = 400,
                                  .room = 950 * MIB,
                                  .comfortable_room = 800 * MIB,
                                  .tight = 100 * MIB,
                                  .order = {0, 1, 2, 3}};
    struct spill spill = spill_for_training(&inputs, false);
    assert_int_equal(spill_cost(&inputs, &spill), 900 * MIB);
    inputs.disk_room[0] = 400;
    spill = spill_for_training(&inputs, false);
    assert_int_equal(spill_cost(&inputs, &spill), 800 * MIB);
}

TEST(frames_are_many_only_where_they_push_no_page_out) {
    struct spill_inputs inputs = {.bytes = 1025 * MIB,
                                  .state_pages = 1024,
                                  .room = 256 * MIB,
                                  .comfortable_room = 256 * MIB,
                                  .disk_room = {1024},
                                  .order = {0, 1, 2, 3}};
    assert_int_equal(spill_for_training(&inputs, false).frames, 16);
    inputs.all_out = true;
    assert_int_equal(spill_for_training(&inputs, false).frames, 64);
    inputs.room = 100 * MIB;
    assert_int_equal(spill_for_training(&inputs, false).frames, 25);
}

TEST(an_idle_job_frees_what_is_asked_and_hardly_more) {
    for (int i = 0; i < CASES; i++) {
        const struct spill_inputs inputs = any_inputs();
        const bool may_shelve = draw(2);
        const struct spill all = spill_to_free(&inputs, UINT64_MAX, may_shelve);
        const uint64_t spare = inputs.bytes - spill_cost(&inputs, &all);
        const uint64_t asked = draw(spare + 1);
        const struct spill spill = spill_to_free(&inputs, asked, may_shelve);
        assert_sound(&inputs, &spill);
        const uint64_t freed = inputs.bytes - spill_cost(&inputs, &spill);
        assert_true(freed >= asked && (spill.shelved || freed < asked + PAGE_BYTES));
        assert_true(may_shelve || !spill.shelved);
    }
}

TEST(every_move_is_short_and_sound_and_they_reach_the_goal) {
    for (int i = 0; i < CASES; i++) {
        struct spill_inputs inputs = any_inputs();
        struct spill now = spill_for_training(&inputs, false);
        inputs.room = inputs.comfortable_room = draw(2 * inputs.bytes + 1);
        memcpy(inputs.order, (uint8_t[]){1, 3, 0, 2}, sizeof inputs.order);
        const struct spill goal = spill_for_training(&inputs, false);
        for (int moves = 0; memcmp(now.pages, goal.pages, sizeof now.pages) != 0; moves++) {
            const struct spill next = spill_next(&now, &goal);
            assert_sound(&inputs, &next);
            assert_true(moves < 64 && spill_pages(&next) <= spill_pages(&now) + 256);
            now = next;
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_job_fits_whenever_it_can_and_fills_the_best_disk_first),
        cmocka_unit_test(a_job_that_the_machine_barely_holds_leaves_it_some),
        cmocka_unit_test(frames_are_many_only_where_they_push_no_page_out),
        cmocka_unit_test(an_idle_job_frees_what_is_asked_and_hardly_more),
        cmocka_unit_test(every_move_is_short_and_sound_and_they_reach_the_goal),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
