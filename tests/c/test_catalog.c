/* Where the catalog puts buffers, and what it charges for them, over seeded random models. */
#include <string.h>

#include "daemon/jobs/catalog.h"
#include "tests/c/testing.h"

enum { SEEDS = 200, DECLARATIONS = 4, MOST_TENSORS = 12 };

static uint64_t below(uint64_t *seed, uint64_t bound) {
    *seed = *seed * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (*seed >> 16) % bound;
}

static uint32_t random_tensors(uint64_t *seed, struct tensor_spec specs[MOST_TENSORS]) {
    const uint32_t count = 1 + (uint32_t)below(seed, MOST_TENSORS);
    for (uint32_t i = 0; i < count; i++) {
        specs[i] = (struct tensor_spec){0};
        specs[i].elements = below(seed, (MAX_TENSOR_ELEMENTS >> below(seed, 41)) + 1);
        specs[i].dtype = (enum dtype)below(seed, DTYPE_COUNT);
        specs[i].gradient_dtype = (enum dtype)below(seed, DTYPE_COUNT);
    }
    return count;
}

struct placed {
    enum region region;
    uint64_t begin, end;
};

struct placements {
    struct placed all[DECLARATIONS * MOST_TENSORS * BUFFER_COUNT];
    size_t count;
};

static void add_placement(struct placements *placements, struct placed added) {
    for (size_t i = 0; i < placements->count; i++) {
        const struct placed other = placements->all[i];
        assert_true(other.region != added.region || other.end <= added.begin ||
                    added.end <= other.begin);
    }
    placements->all[placements->count++] = added;
}

/* Returns the bytes in use. */
static uint64_t check_staged(const struct catalog *catalog, struct placements *placements) {
    const struct extent *extent = &catalog->staged;
    for (enum region region = 0; region < REGION_COUNT; region++) {
        assert_int_equal(extent->span[region].offset % HUGE_PAGE, 0);
        assert_true(extent->span[region].size > 0);
    }
    uint64_t used = 0;
    for (uint32_t i = 0; i < extent->tensor_count; i++) {
        const struct tensor_record *record = &catalog->tensors[extent->first_tensor + i].record;
        assert_int_equal(record->in_use & ~record->placed, 0);
        for (enum buffer buffer = 0; buffer < BUFFER_COUNT; buffer++) {
            if (!buffer_in(record->placed, buffer))
                continue;
            const struct span span = extent->span[buffer_region(buffer)];
            const uint64_t size = buffer_size(record, buffer);
            const uint64_t begin = span.offset + record->offset[buffer];
            assert_int_equal(begin % (buffer_is_count(buffer) ? 8 : 64), 0);
            assert_true(begin + size <= span.offset + span.size);
            add_placement(placements, (struct placed){buffer_region(buffer), begin, begin + size});
            used += buffer_in(record->in_use, buffer) ? size : 0;
        }
    }
    return used;
}

static void check_model(const struct rule *rule, uint64_t seed) {
    struct hypers hypers;
    for (size_t h = 0; h < RULE_MAX_HYPERS; h++)
        hypers.value[h] = rule->hypers[h].fallback;
    for (size_t h = 0; rule->hypers[h].name; h++) /* these tensors are no matrices */
        hypers.value[h] += strcmp(rule->hypers[h].name, "adamw") == 0;
    const struct groups groups = {&hypers, 1};
    struct catalog catalog = {.rule = rule, .state = seed % STATE_FORMATS, .accumulates = seed % 2};
    struct placements placements = {0};
    for (int i = 0; i < DECLARATIONS; i++) {
        struct tensor_spec specs[MOST_TENSORS];
        uint64_t bytes;
        uint32_t count = random_tensors(&seed, specs);
        assert_ok(catalog_stage(&catalog, groups, HOME_HOST, specs, count, &bytes, NULL));
        catalog_discard(&catalog);

        const uint32_t before = catalog.count;
        count = random_tensors(&seed, specs);
        assert_ok(catalog_stage(&catalog, groups, HOME_HOST, specs, count, &bytes, NULL));
        const uint64_t used = check_staged(&catalog, &placements);
        assert_in_range(bytes, used, used + 2 * KIB * count);
        catalog_commit(&catalog);
        assert_int_equal(catalog.count, before + count);
    }
    catalog_free(&catalog);
}

TEST(buffers_are_aligned_apart_and_paid_for) {
    for (size_t r = 0; rule_at(r); r++)
        for (uint64_t seed = 0; seed < SEEDS; seed++)
            check_model(rule_at(r), seed);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(buffers_are_aligned_apart_and_paid_for)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
