/* The codec of activations, against a reader in float64 that is written from its description. */
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/activations/codec.h"
#include "tests/c/kernels/random.h"
#include "tests/c/kernels/testing.h"

static const unsigned widths[] = {8, 4, 2};
static const size_t counts[] = {1, 7, 255, 256, 257, 1000, 4099};

#define FOR_EACH_FORMAT(dtype, bits)                                                               \
    for (enum dtype dtype = 0; (dtype) < DTYPE_COUNT; (dtype)++)                                   \
        for (const unsigned *(bits) = widths; (bits) < widths + LENGTH(widths); (bits)++)

/* Each array has exactly its size, so that the sanitizer sees any access past it. */
struct trial {
    struct coding coding;
    void *decoded;
    uint32_t refused;
};

static struct trial *trial_new(enum dtype dtype, unsigned bits, size_t count) {
    struct trial *t = calloc(1, sizeof *t);
    assert_non_null(t);
    t->coding = (struct coding){malloc(count * dtype_size(dtype)),
                                malloc(codec_size(count, bits)),
                                count,
                                dtype,
                                bits,
                                .widest = FLT_MAX,
                                .refused = &t->refused};
    t->decoded = malloc(count * dtype_size(dtype));
    assert_true(t->coding.values && t->coding.encoded && t->decoded);
    uint64_t seed = count;
    random_fill(&seed, MIX_ORDINARY, dtype, t->coding.values, count);
    return t;
}

static void trial_free(struct trial *t) {
    free(t->coding.values);
    free(t->coding.encoded);
    free(t->decoded);
    free(t);
}

static double original(const struct trial *t, size_t i) {
    return element_get(t->coding.dtype, t->coding.values, i);
}

static double decoded(const struct trial *t, size_t i) {
    return element_get(t->coding.dtype, t->decoded, i);
}

static void set(struct trial *t, size_t i, double value) {
    element_set(t->coding.dtype, t->coding.values, i, (float)value);
}

/* False if it was refused. */
static bool round_trip(struct trial *t, enum isa isa) {
    const uint64_t groups = codec_groups(t->coding.count);
    t->refused = 0;
    codec_encode(isa, &t->coding, 0, groups);
    struct coding back = t->coding;
    back.values = t->decoded;
    if (!t->refused)
        codec_decode(isa, &back, 0, groups);
    return !t->refused;
}

struct grid {
    double low, step;
    unsigned first;
};

/* The levels of the group of element `i`, from the original values alone. */
static struct grid grid_of(const struct trial *t, size_t i) {
    double low = INFINITY;
    double high = -INFINITY;
    unsigned zeros = 0;
    for (size_t j = i / 256 * 256; j < t->coding.count && j / 256 == i / 256; j++) {
        zeros |= original(t, j) == 0;
        low = original(t, j) == 0 ? low : fmin(low, original(t, j));
        high = original(t, j) == 0 ? high : fmax(high, original(t, j));
    }
    if (low >= high)
        return (struct grid){low == high ? low : 0, 0, 1};
    return (struct grid){low, (high - low) / (pow(2, t->coding.bits) - 1 - zeros), zeros};
}

static double read_back(const struct trial *t, size_t i, struct grid grid) {
    const size_t bits = t->coding.bits;
    const size_t bytes = 32 * bits;
    const unsigned char *codes = (unsigned char *)t->coding.encoded + i / 256 * bytes;
    const unsigned code = codes[i % 256 % bytes] >> (i % 256 / bytes * bits) & ((1U << bits) - 1);
    return code < grid.first ? 0 : grid.low + (code - grid.first) * grid.step;
}

static void thin_out(struct trial *t) {
    for (size_t i = 300; i < t->coding.count; i += 3)
        set(t, i, i % 2 ? 0.0 : -0.0);
}

TEST(each_element_gets_one_of_the_two_levels_around_it) {
    static const double half_ulps[] = {0, 0x1p-8, 0x1p-11};
    FOR_EACH_FORMAT(dtype, bits) {
        for (size_t c = 0; c < LENGTH(counts); c++) {
            struct trial *t = trial_new(dtype, *bits, counts[c]);
            thin_out(t);
            assert_true(round_trip(t, widest_isa()));
            struct grid grid = {0};
            for (size_t i = 0; i < counts[c]; i++) {
                grid = i % 256 ? grid : grid_of(t, i);
                const double level = read_back(t, i, grid);
                assert_true(fabs(level - original(t, i)) <= grid.step * 1.0001);
                assert_true(fabs(decoded(t, i) - level) <= fabs(level) * half_ulps[dtype] + 1e-6);
            }
            trial_free(t);
        }
    }
}

TEST(the_mean_over_keys_is_the_original) {
    enum { COUNT = 600, KEYS = 4000 };
    for (size_t w = 0; w < LENGTH(widths); w++) {
        struct trial *t = trial_new(DTYPE_F32, widths[w], COUNT);
        thin_out(t);
        double sums[COUNT] = {0};
        for (t->coding.key = 0; t->coding.key < KEYS; t->coding.key++) {
            assert_true(round_trip(t, widest_isa()));
            for (size_t i = 0; i < COUNT; i++)
                sums[i] += decoded(t, i);
        }
        /* One draw deviates by half a step at most. Rounding to nearest would fail tenfold. */
        for (size_t i = 0; i < COUNT; i++)
            assert_true(fabs(sums[i] / KEYS - original(t, i)) <=
                        5 * 0.5 * grid_of(t, i).step / sqrt(KEYS));
        trial_free(t);
    }
}

TEST(every_instruction_set_and_every_split_gives_the_same_bytes) {
    FOR_EACH_FORMAT(dtype, bits) {
        for (enum mix mix = MIX_ORDINARY; mix <= MIX_TINY; mix++) {
            struct trial *pair[2];
            for (size_t p = 0; p < 2; p++) {
                pair[p] = trial_new(dtype, *bits, 1333);
                random_fill(&(uint64_t){1}, mix, dtype, pair[p]->coding.values, 1333);
                thin_out(pair[p]);
            }
            assert_true(round_trip(pair[0], ISA_SCALAR));
            FOR_EACH_ISA(isa) {
                assert_true(round_trip(pair[1], isa));
                assert_memory_equal(pair[0]->decoded, pair[1]->decoded, 1333 * dtype_size(dtype));
                memset(pair[1]->coding.encoded, 0, codec_size(1333, *bits));
                codec_encode(isa, &pair[1]->coding, 2, 6);
                codec_encode(isa, &pair[1]->coding, 0, 2);
                assert_memory_equal(pair[0]->coding.encoded, pair[1]->coding.encoded,
                                    codec_size(1333, *bits));
            }
            trial_free(pair[0]);
            trial_free(pair[1]);
        }
    }
}

TEST(what_relu_let_through_stays_positive_and_the_rest_zero) {
    FOR_EACH_FORMAT(dtype, bits) {
        struct trial *t = trial_new(dtype, *bits, 2000);
        for (size_t i = 0; i < 2000; i++)
            set(t, i, i % 100 == 0 ? 0x1p-24 : fmax(original(t, i), 0));
        assert_true(round_trip(t, widest_isa()));
        for (size_t i = 0; i < 2000; i++)
            assert_true(original(t, i) > 0 ? decoded(t, i) > 0 : decoded(t, i) == 0);
        trial_free(t);
    }
}

TEST(a_mask_loses_nothing_and_anything_else_is_no_mask) {
    FOR_EACH_FORMAT(dtype, bits) {
        struct trial *t = trial_new(dtype, *bits, 1000);
        t->coding.widest = 0;
        for (size_t i = 0; i < 1000;
             i++) /* the first group is all ones, and the second all zeros */
            set(t, i, i < 256 || (i >= 512 && original(t, i) > 0) ? 1 / 0.9 : 0);
        assert_true(round_trip(t, widest_isa()));
        assert_memory_equal(t->decoded, t->coding.values, 1000 * dtype_size(dtype));
        set(t, 900, 1);
        assert_false(round_trip(t, widest_isa()));
        trial_free(t);
    }
}

TEST(one_wild_element_anywhere_is_refused) {
    static const float wild[] = {INFINITY, -INFINITY, NAN, -NAN, -60000};
    FOR_EACH_ISA(isa) {
        for (enum dtype dtype = 0; dtype < DTYPE_COUNT; dtype++) {
            struct trial *t = trial_new(dtype, 4, 300);
            t->coding.widest = 30000;
            for (size_t i = 0; i < 300; i++) {
                const double tame = original(t, i);
                set(t, i, wild[i % LENGTH(wild)]);
                assert_false(round_trip(t, isa));
                set(t, i, tame);
            }
            assert_true(round_trip(t, isa));
            trial_free(t);
        }
    }
}

TEST(the_noise_changes_with_the_data) {
    struct trial *t = trial_new(DTYPE_F32, 2, 256);
    unsigned char before[64];
    assert_true(round_trip(t, widest_isa()));
    memcpy(before, t->coding.encoded, sizeof before);
    for (size_t i = 0; i < 256; i++) /* which leaves each as far between its levels as it was */
        set(t, i, 2 * original(t, i));
    assert_true(round_trip(t, widest_isa()));
    assert_memory_not_equal(before, t->coding.encoded, sizeof before);
    trial_free(t);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_element_gets_one_of_the_two_levels_around_it),
        cmocka_unit_test(the_mean_over_keys_is_the_original),
        cmocka_unit_test(every_instruction_set_and_every_split_gives_the_same_bytes),
        cmocka_unit_test(what_relu_let_through_stays_positive_and_the_rest_zero),
        cmocka_unit_test(a_mask_loses_nothing_and_anything_else_is_no_mask),
        cmocka_unit_test(one_wild_element_anywhere_is_refused),
        cmocka_unit_test(the_noise_changes_with_the_data),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
