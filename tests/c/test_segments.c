/* How tensors are cut into segments. */
#include "common/bounds.h"
#include "common/segments.h"
#include "kernels/kernels.h"
#include "tests/c/testing.h"

#define CHUNK ((uint64_t)CHUNK_ELEMENTS)

static struct cuts cuts;

static int forget(void **state) {
    (void)state;
    cuts_free(&cuts);
    return 0;
}

static void declare(const uint64_t *sizes, size_t count, uint64_t segment_elements) {
    for (size_t i = 0; i < count; i++)
        assert_ok(cuts_add(&cuts, sizes[i], segment_elements, i == 0, NULL));
}

static void assert_slices(const struct slice *expected, size_t count) {
    assert_int_equal(cuts.count.slices, count);
    assert_memory_equal(cuts.slices, expected, count * sizeof *expected);
}

TEST(small_tensors_share_a_segment_and_large_ones_are_cut_on_chunks) {
    declare((uint64_t[]){1, 0, 3 * CHUNK + 5, CHUNK - 64, 7}, 5, 2 * CHUNK);
    const struct slice expected[] = {
        {0, 0, 0, 1, 0},         {2, 0, 0, CHUNK, 64},      {2, 1, CHUNK, 2 * CHUNK, 0},
        {2, 2, 3 * CHUNK, 5, 0}, {3, 2, 0, CHUNK - 64, 64}, {4, 2, 0, 7, CHUNK},
    };
    assert_slices(expected, COUNT_OF(expected));
}

TEST(each_declaration_starts_a_segment_unless_it_is_on_the_cpu) {
    declare((uint64_t[]){5}, 1, CHUNK);
    declare((uint64_t[]){9 * CHUNK}, 1, 0);
    declare((uint64_t[]){0}, 1, CHUNK);
    declare((uint64_t[]){5}, 1, CHUNK);
    const struct slice expected[] = {
        {0, 0, 0, 5, 0}, {1, NO_SEGMENT, 0, 9 * CHUNK, 0}, {3, 2, 0, 5, 0}};
    assert_slices(expected, COUNT_OF(expected));
    const struct segment segments[] = {{0, 1, 64}, {2, 2, 0}, {2, 3, 64}};
    assert_int_equal(cuts.count.segments, COUNT_OF(segments));
    assert_memory_equal(cuts.segments, segments, sizeof segments);
}

TEST(too_many_segments_are_refused_and_taken_back) {
    declare((uint64_t[]){5}, 1, CHUNK);
    const struct cut_counts before = cuts.count;
    assert_int_equal(cuts_add(&cuts, MAX_SEGMENTS * CHUNK, CHUNK, true, NULL),
                     GRADD_RESOURCE_EXHAUSTED);
    cuts.count = before;
    declare((uint64_t[]){(MAX_SEGMENTS - 1) * CHUNK}, 1, CHUNK);
    assert_int_equal(cuts.count.segments, MAX_SEGMENTS);
    assert_int_equal(cuts.first_slice[1], 1);
    assert_int_equal(cuts.segments[0].elements, 64);
}

TEST(offsets_go_beyond_32_bits) {
    declare((uint64_t[]){(UINT64_C(1) << 33) + 1}, 1, 1 << 28);
    assert_int_equal(cuts.count.segments, 33);
    assert_int_equal(cuts.slices[32].first, UINT64_C(1) << 33);
}

static void check_tensor(uint32_t tensor, uint64_t elements) {
    uint64_t end = 0;
    FOR_EACH_SLICE_OF_TENSOR (slice, &cuts, tensor) {
        assert_true(slice->tensor == tensor && slice->count > 0);
        assert_true(slice->first == end && end % CHUNK == 0);
        end += slice->count;
    }
    assert_int_equal(end, elements);
}

static void check_segment(uint32_t segment, uint64_t capacity) {
    uint64_t end = 0;
    FOR_EACH_SLICE_IN_SEGMENT (slice, &cuts, segment) {
        assert_true(slice->segment == segment && slice->place == round_up(end, 64));
        end = slice->place + slice->count;
    }
    assert_int_equal(cuts.segments[segment].elements, round_up(end, 64));
    assert_in_range(end, segment + 1 < cuts.count.segments ? capacity - CHUNK - 63 : 0, capacity);
}

TEST(slices_tile_their_tensors_and_fill_their_segments) {
    uint64_t sizes[300];
    for (uint64_t i = 0; i < COUNT_OF(sizes); i++)
        sizes[i] = i * i * 7919 % (i % 3 ? 200 : 9 * CHUNK);
    for (uint64_t segment_elements = CHUNK + 1; segment_elements < 6 * CHUNK;
         segment_elements += 3001) {
        cuts_free(&cuts);
        declare(sizes, COUNT_OF(sizes), segment_elements);
        for (uint32_t i = 0; i < COUNT_OF(sizes); i++)
            check_tensor(i, sizes[i]);
        for (uint32_t i = 0; i < cuts.count.segments; i++)
            check_segment(i, round_up(segment_elements, CHUNK));
    }
}

#define WITH_CUTS(test) cmocka_unit_test_teardown(test, forget)

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_CUTS(small_tensors_share_a_segment_and_large_ones_are_cut_on_chunks),
        WITH_CUTS(each_declaration_starts_a_segment_unless_it_is_on_the_cpu),
        WITH_CUTS(too_many_segments_are_refused_and_taken_back),
        WITH_CUTS(offsets_go_beyond_32_bits),
        WITH_CUTS(slices_tile_their_tensors_and_fill_their_segments),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
