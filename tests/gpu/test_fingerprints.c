/* gradd_fingerprint and gradd_stage against plain references, on whichever driver is found. */
#include <math.h>

#include "tests/gpu/mirror.h"

enum { MAX_RANGES = 1200 };

/* In elements: around a unit, a batch and a block, and several blocks. */
static const size_t lengths[] = {1, 2, 7, 8, 9, 17, 8191, 8192, 16383, 16384, 16385, 34002};

static uint64_t split_mix(uint64_t x) {
    x ^= x >> 30;
    x *= 0xbf58476d1ce4e5b9U;
    x ^= x >> 27;
    x *= 0x94d049bb133111ebU;
    return x ^ x >> 31;
}

/* As the head of kernels/cuda/fingerprint.cuh defines it. */
static uint64_t expected_print(const void *data, size_t size) {
    uint64_t print = split_mix(size);
    uint64_t key = 0;
    for (size_t at = 0; at < round_up(size, 16); at += sizeof key) {
        uint64_t word = 0;
        if (at < size)
            memcpy(&word, (const char *)data + at, min_u64(sizeof word, size - at));
        key += 0x9e3779b97f4a7c15U;
        print += split_mix(word ^ key);
    }
    return print;
}

static void *random_array(uint64_t seed, enum mix mix, enum dtype dtype, size_t count) {
    void *array = malloc(count * dtype_size(dtype));
    assert_non_null(array);
    random_fill(&seed, mix, dtype, array, count);
    return array;
}

/* Ranges that share a launch. */
struct survey {
    struct mirror *mirror;
    size_t count;
    uint64_t blocks;
    void *data[MAX_RANGES];
    struct cuda_range ranges[MAX_RANGES];
    uint64_t prints[MAX_RANGES];
};

static struct survey *survey_new(void **state) {
    struct survey *s = calloc(1, sizeof *s);
    assert_non_null(s);
    s->mirror = *state;
    mirror_clear(s->mirror);
    return s;
}

/* Takes over `data`. */
static void survey_add(struct survey *s, void *data, size_t size, size_t skew) {
    assert_true(s->count < MAX_RANGES);
    char label[64];
    (void)snprintf(label, sizeof label, "range %zu, size=%zu skew=%zu", s->count, size, skew);
    s->data[s->count] = data;
    s->ranges[s->count] = (struct cuda_range){
        mirror_add(s->mirror, data, size, skew, "data", label), size, s->blocks,
        mirror_add(s->mirror, &s->prints[s->count], sizeof *s->prints, 0, "print", label)};
    s->count++;
    s->blocks += cuda_range_blocks(size);
}

/* Afterwards, `prints` holds what the GPU found. */
static void survey_check(struct survey *s) {
    struct mirror *m = s->mirror;
    const struct cuda_ranges all = {
        mirror_add(m, s->ranges, s->count * sizeof *s->ranges, 0, "ranges", "the launch"),
        s->count};
    mirror_upload(m);
    gpu_fingerprint(m->gpu, m->stream, all, s->blocks);
    for (size_t i = 0; i < s->count; i++)
        s->prints[i] = expected_print(s->data[i], s->ranges[i].size);
    mirror_check(m);
}

static void survey_free(struct survey *s) {
    for (size_t i = 0; i < s->count; i++)
        free(s->data[i]);
    free(s);
}

TEST(a_print_is_the_same_at_every_alignment) {
    struct survey *s = survey_new(state);
    for (size_t i = 0; i < LENGTH(lengths); i++)
        for (size_t skew = 0; skew < 16; skew += 2)
            survey_add(s, random_array(i, MIX_WILD, DTYPE_F16, lengths[i]), 2 * lengths[i], skew);
    survey_check(s);
    survey_free(s);
}

static void assert_prints_differ(struct survey *s) {
    survey_check(s);
    for (size_t i = 0; i < s->count; i++)
        for (size_t j = 0; j < i; j++)
            if (s->prints[i] == s->prints[j])
                fail_msg("ranges %zu and %zu have the same print", j, i);
    survey_free(s);
}

TEST(every_flipped_bit_and_pair_of_signs_shows) {
    enum { COUNT = 27, SIZE = 4 * COUNT };
    struct survey *s = survey_new(state);
    for (size_t bit = 0; bit <= (size_t)8 * SIZE; bit++) {
        unsigned char *bytes = random_array(1, MIX_ORDINARY, DTYPE_F32, COUNT);
        if (bit < (size_t)8 * SIZE)
            bytes[bit / 8] ^= 1U << bit % 8;
        survey_add(s, bytes, SIZE, 0);
    }
    for (size_t i = 0; i < 16; i++) {
        for (size_t j = 0; j < i; j++) {
            float *values = random_array(1, MIX_ORDINARY, DTYPE_F32, COUNT);
            values[i] = -values[i];
            values[j] = -values[j];
            survey_add(s, values, SIZE, 0);
        }
    }
    assert_prints_differ(s);
}

/* What clipping, unscaling or a hook could do to a gradient. */
TEST(scaling_negating_and_permuting_show) {
    static const float factors[] = {1, -1, 2, 0.5F, 0.99F, 0};
    enum { COUNT = CUDA_RANGE_BLOCK_BYTES };
    for (enum dtype dtype = 0; dtype < DTYPE_COUNT; dtype++) {
        const size_t size = COUNT * dtype_size(dtype);
        struct survey *s = survey_new(state);
        for (size_t f = 0; f < LENGTH(factors); f++) {
            void *values = random_array(2, MIX_ORDINARY, dtype, COUNT);
            for (size_t i = 0; i < COUNT; i++)
                element_set(dtype, values, i, element_get(dtype, values, i) * factors[f]);
            survey_add(s, values, size, 0);
        }
        AUTO_FREE char *original = random_array(2, MIX_ORDINARY, dtype, COUNT);
        for (size_t run = 2; run < size; run *= 2) {
            char *swapped = random_array(2, MIX_ORDINARY, dtype, COUNT);
            memcpy(swapped, original + run, run);
            memcpy(swapped + run, original, run);
            survey_add(s, swapped, size, 0);
        }
        assert_prints_differ(s);
    }
}

TEST(zeros_of_different_lengths_differ) {
    struct survey *s = survey_new(state);
    for (size_t i = 0; i < LENGTH(lengths); i++)
        survey_add(s, calloc(lengths[i], 2), 2 * lengths[i], 0);
    assert_prints_differ(s);
}

/* Picks the nearer of the two neighbours by measuring, where the kernel adds and shifts. */
static uint16_t nearest_bf16(float value) {
    const uint16_t below = (uint16_t)(float_bits(value) >> 16); /* in magnitude */
    if (isinf(value))
        return below;
    const double under = fabsf(value) - (double)fabsf(bits_float((uint32_t)below << 16));
    const double next = fabsf(bits_float((uint32_t)(below + 1) << 16));
    const double over = (isinf(next) ? 0x1p128 : next) - fabsf(value);
    return under < over || (under == over && below % 2 == 0) ? below : below + 1;
}

static void add_as_torch_does(enum dtype dtype, void *to, const void *from, size_t count) {
    for (size_t i = 0; i < count; i++) {
        const float sum = element_get(dtype, to, i) + element_get(dtype, from, i);
        if (dtype == DTYPE_F32)
            ((float *)to)[i] = isnan(sum) ? NAN : sum;
        else if (isnan(sum))
            ((uint16_t *)to)[i] = dtype == DTYPE_BF16 ? 0x7fc0 : 0x7e00;
        else if (dtype == DTYPE_BF16)
            ((uint16_t *)to)[i] = nearest_bf16(sum);
        else
            element_set(dtype, to, i, sum);
    }
}

static void check_stage(struct mirror *m, enum dtype dtype, bool add, enum mix mix, size_t count,
                        size_t skew) {
    const size_t size = count * dtype_size(dtype);
    void *from = random_array(count, mix, dtype, count);
    void *to = random_array(~count, mix, dtype, count);
    uint64_t print = 0;
    char label[96];
    (void)snprintf(label, sizeof label, "staging dtype=%d add=%d mix=%d count=%zu skew=%zu", dtype,
                   add, mix, count, skew);
    mirror_clear(m);
    struct cuda_staging staging = {.from.size = size, .dtype = dtype, .add = add};
    staging.from.data = mirror_add(m, from, size, skew, "source", label);
    staging.to = mirror_add(m, to, size, 0, "target", label);
    staging.from.print = mirror_add(m, &print, sizeof print, 0, "print", label);
    mirror_upload(m);
    gpu_stage(m->gpu, m->stream, staging);
    if (add)
        add_as_torch_does(dtype, to, from, count);
    else
        memcpy(to, from, size);
    print = expected_print(to, size);
    mirror_check(m);
    free(from);
    free(to);
}

static void check_stages(struct mirror *m, bool add) {
    for (enum dtype dtype = 0; dtype < DTYPE_COUNT; dtype++) {
        for (size_t i = 0; i < LENGTH(lengths); i++) {
            for (size_t skew = 0; skew < 16; skew += dtype_size(dtype))
                check_stage(m, dtype, add, MIX_WILD, lengths[i], skew);
            check_stage(m, dtype, add, MIX_TINY, lengths[i], 0);
        }
    }
}

TEST(staging_copies_every_bit_and_prints_the_copy) { check_stages(*state, false); }
TEST(staging_adds_with_ties_to_even_and_prints_the_sum) { check_stages(*state, true); }

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_print_is_the_same_at_every_alignment),
        cmocka_unit_test(every_flipped_bit_and_pair_of_signs_shows),
        cmocka_unit_test(scaling_negating_and_permuting_show),
        cmocka_unit_test(zeros_of_different_lengths_differ),
        cmocka_unit_test(staging_copies_every_bit_and_prints_the_copy),
        cmocka_unit_test(staging_adds_with_ties_to_even_and_prints_the_sum),
    };
    return cmocka_run_group_tests(tests, mirror_open, mirror_close);
}
