/* The parts of kernels/sparse/sparse.h, each against a plain loop. Every buffer has its exact size,
 * so that the sanitizer sees a byte too many. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/sparse/chunk.h"
#include "tests/c/kernels/random.h"
#include "tests/c/kernels/testing.h"

static const size_t counts[] = {1, 7, 63, 64, 65, 200, 1000, 4032, 4095, CHUNK_ELEMENTS};

static float *random_floats(uint64_t *random, enum mix mix, size_t count) {
    float *x = malloc(count * sizeof *x);
    random_fill(random, mix, DTYPE_F32, x, count);
    return x;
}

static bool has(const struct sparse_mask *mask, size_t i) {
    return mask->words[i / 64] >> i % 64 & 1;
}

static void assert_mask(const struct sparse_mask *mask, const bool *wanted, size_t count) {
    size_t kept = 0;
    for (size_t i = 0; i < CHUNK_ELEMENTS; i++) {
        if (has(mask, i) != (i < count && wanted[i]))
            fail_msg("element %zu of %zu", i, count);
        kept += has(mask, i);
    }
    assert_int_equal(mask->kept, kept);
}

static void check_correct(enum isa isa, enum dtype dtype, enum mix mix, size_t count) {
    uint64_t random = count;
    void *values = malloc(count * dtype_size(dtype));
    random_fill(&random, mix, dtype, values, count);
    float *residual = random_floats(&random, mix, count);
    float *accumulated = random_floats(&random, mix, count);
    float *x = malloc(count * sizeof *x);
    const struct sparse_source source = {{values, accumulated, dtype, 0.3F}, 0.7F, residual};
    const bool finite = sparse_correct(isa, &source, count, x);
    double sum = 0, squares = 0;
    for (size_t i = 0; i < count; i++) {
        const float wanted =
            fmaf(fmaf(element_get(dtype, values, i), 0.3F, accumulated[i]), 0.7F, residual[i]);
        assert_int_equal(float_bits(x[i]), float_bits(isnan(wanted) ? NAN : wanted));
        sum += x[i];
        squares += (double)x[i] * x[i];
    }
    const struct sparse_moments moments = sparse_moments(isa, x, count);
    const struct sparse_moments scalar = sparse_moments(ISA_SCALAR, x, count);
    assert_memory_equal(&moments, &scalar, sizeof scalar);
    assert_int_equal(finite, !!isfinite(squares));
    assert_int_equal(finite, !!isfinite(moments.squares));
    if (finite && mix != MIX_TINY) {
        assert_true(fabs(moments.squares - squares) <= 1e-5 * squares);
        assert_true(fabs(moments.sum - sum) <= 1e-5 * sqrt(squares * (double)count));
    }
    free(values);
    free(residual);
    free(accumulated);
    free(x);
}

TEST(a_source_is_corrected_and_measured) {
    FOR_EACH_ISA(isa) {
        for (size_t c = 0; c < LENGTH(counts); c++)
            for (enum dtype dtype = 0; dtype < DTYPE_COUNT; dtype++)
                for (enum mix mix = 0; mix < MIX_COUNT; mix++)
                    check_correct(isa, dtype, mix, counts[c]);
    }
}

TEST(a_threshold_keeps_what_passes_it_and_nan) {
    static const float thresholds[] = {-1, -0.0F, 0, 0.25F, INFINITY, NAN};
    uint64_t random = 2;
    FOR_EACH_ISA(isa) {
        for (size_t c = 0; c < LENGTH(counts) * LENGTH(thresholds); c++) {
            const size_t count = counts[c % LENGTH(counts)];
            const float threshold = thresholds[c / LENGTH(counts)];
            float *x = random_floats(&random, MIX_WILD, count);
            float *kept = malloc(count * sizeof *kept);
            float *left = memcpy(malloc(count * sizeof *left), x, count * sizeof *left);
            struct sparse_mask mask;
            bool wanted[CHUNK_ELEMENTS];
            sparse_select_above(isa, x, count, threshold, &mask);
            sparse_split(isa, left, &mask, count, kept, left);
            for (size_t i = 0; i < count; i++) {
                wanted[i] = !(fabsf(x[i]) <= threshold);
                assert_int_equal(float_bits(kept[i]), wanted[i] ? float_bits(x[i]) : 0);
                assert_int_equal(float_bits(left[i]), wanted[i] ? 0 : float_bits(x[i]));
            }
            assert_mask(&mask, wanted, count);
            free(x);
            free(kept);
            free(left);
        }
    }
}

static int descending(const void *a, const void *b) {
    return (*(const uint64_t *)a < *(const uint64_t *)b) -
           (*(const uint64_t *)a > *(const uint64_t *)b);
}

TEST(top_k_is_what_a_stable_sort_gives) {
    uint64_t random = 3;
    for (unsigned round = 0; round < 400; round++) {
        const size_t count = counts[round % LENGTH(counts)];
        const size_t k = 1 + random_below(&random, round % 3 ? (count + 15) / 16 : count);
        float *x = random_floats(&random, random_below(&random, MIX_COUNT), count);
        const unsigned shape = random_below(&random, 6);
        uint64_t order[CHUNK_ELEMENTS];
        for (size_t i = 0; i < count; i++) {
            if (shape == 0) /* many ties */
                x[i] = (float)random_below(&random, 5) - 2;
            if ((shape == 1 && random_below(&random, 100)) || (shape == 2 && i % 64 != 3))
                x[i] = 0;
            order[i] = (uint64_t)(float_bits(x[i]) << 1) << 16 | (CHUNK_ELEMENTS - i);
        }
        qsort(order, count, sizeof *order, descending);
        bool wanted[CHUNK_ELEMENTS] = {0};
        for (size_t i = 0; i < k; i++)
            wanted[CHUNK_ELEMENTS - (order[i] & 0xffff)] = true;
        FOR_EACH_ISA(isa) {
            struct sparse_mask mask;
            chunk_select_top(LONE_CHUNK(isa, x, count), k, &mask);
            assert_mask(&mask, wanted, count);
        }
        free(x);
    }
}

static size_t block_of(struct sparse_blocks blocks, size_t i) {
    if (!blocks.columns)
        return i / blocks.size;
    const size_t across = (blocks.columns + blocks.size - 1) / blocks.size;
    return i / blocks.columns / blocks.size * across + i % blocks.columns / blocks.size;
}

/* Whole numbers, so that the order of a sum does not matter. */
static void check_blocks(enum isa isa, struct sparse_blocks blocks) {
    uint64_t random = blocks.size;
    const size_t count = block_of(blocks, blocks.elements - 1) + 1;
    assert_int_equal(sparse_block_count(&blocks), count);
    float *x = malloc(blocks.elements * sizeof *x);
    double *squares = calloc(count, sizeof *squares);
    for (size_t i = 0; i < blocks.elements; i++) {
        x[i] = (float)random_below(&random, 7) - 3;
        squares[block_of(blocks, i)] += x[i] * x[i];
    }
    const float threshold = floorf(sqrtf((float)squares[0]));
    uint8_t *flags = memset(malloc((count + 7) / 8), 0xff, (count + 7) / 8);
    const struct sparse_source source = {{x, NULL, DTYPE_F32, 1}, 1, NULL};
    sparse_mark_blocks(isa, &source, &blocks, threshold, count / 16 * 8, count, flags);
    sparse_mark_blocks(isa, &source, &blocks, threshold, 0, count / 16 * 8, flags);
    for (size_t first = 0; first < blocks.elements; first += CHUNK_ELEMENTS) {
        bool wanted[CHUNK_ELEMENTS];
        size_t length = 0;
        for (; length < CHUNK_ELEMENTS && first + length < blocks.elements; length++)
            wanted[length] = squares[block_of(blocks, first + length)] > threshold * threshold;
        struct sparse_mask mask;
        sparse_select_blocks(&blocks, flags, first, length, &mask);
        assert_mask(&mask, wanted, length);
    }
    free(x);
    free(squares);
    free(flags);
}

TEST(blocks_are_kept_by_their_norms_up_to_ragged_edges) {
    static const struct sparse_blocks cases[] = {
        {1, 0, 1},        {9000, 0, 1},     {9001, 0, 7},        {20000, 0, 4099},
        {100, 0, 1000},   {10100, 101, 4},  {9000, 1, 3},        {9000, 3, 16},
        {35035, 5005, 3}, {16384, 128, 64}, {27000, 9000, 4500}, {8192, 8192, 32},
    };
    FOR_EACH_ISA(isa) {
        for (size_t c = 0; c < LENGTH(cases); c++)
            check_blocks(isa, cases[c]);
    }
}

/* Runs whose lengths and gaps vary from mask to mask, so that every form of index comes up. */
static struct sparse_mask random_mask(uint64_t *random, size_t count) {
    const uint32_t gap = 1U << random_below(random, 14), run = 1U << random_below(random, 4) * 3;
    struct sparse_mask mask = {0};
    for (size_t i = random_below(random, gap); i < count; i += random_below(random, gap))
        for (uint32_t n = 1 + random_below(random, run); n && i < count; n--, i++, mask.kept++)
            mask.words[i / 64] |= UINT64_C(1) << i % 64;
    return mask;
}

/* Returns the record's form. */
static unsigned check_record(enum isa isa, struct sparse_format format, uint64_t seed) {
    const size_t count = counts[random_below(&seed, LENGTH(counts))];
    const struct sparse_mask mask = random_mask(&seed, count);
    float *x = random_floats(&seed, MIX_ORDINARY, count);
    float *left = memcpy(malloc(count * sizeof *x), x, count * sizeof *x);
    float *sent = malloc(count * sizeof *x);
    const size_t size = SPARSE_HEADER_SIZE + sparse_chunk_size(format, &mask, count);
    uint8_t *payload = malloc(size);
    uint8_t *record = payload + SPARSE_HEADER_SIZE;
    sparse_write_header(&(struct sparse_header){format, false, count, size}, payload);
    assert_int_equal(
        sparse_write_chunk(isa, format, seed % 2 ? x : left, &mask, count, record, left),
        size - SPARSE_HEADER_SIZE);

    assert_null(sparse_decode(isa, payload, size, count, DTYPE_F32, false, sent));
    assert_null(sparse_decode(isa, payload, size, count, DTYPE_F32, true, left));
    static const float errors[] = {0, 0x1p-8F, 0x1p-11F, 0x1p-6F, 2};
    for (size_t i = 0; i < count; i++) {
        assert_true(has(&mask, i) ? fabsf(sent[i] - x[i]) <= errors[format.values] : sent[i] == 0);
        assert_true(fabsf(left[i] - x[i]) <= (format.values == SPARSE_2BIT ? 0x1p-23F : 0));
    }
    assert_non_null(sparse_decode(isa, payload, size, count + 1, DTYPE_F32, false, sent));
    const unsigned form = record[1] >> 5;
    free(x);
    free(left);
    free(sent);
    free(payload);
    return form;
}

TEST(what_a_record_sends_and_leaves_add_up) {
    FOR_EACH_ISA(isa) {
        for (enum sparse_values values = 0; values < SPARSE_VALUES; values++) {
            unsigned forms = 0;
            for (uint64_t seed = 0; seed < 150; seed++)
                forms |= 1U << check_record(isa, (struct sparse_format){values, true}, seed);
            assert_int_equal(forms, 0x1f);
            for (uint64_t seed = 0; seed < 20; seed++)
                assert_int_equal(check_record(isa, (struct sparse_format){values, false}, seed), 0);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_source_is_corrected_and_measured),
        cmocka_unit_test(a_threshold_keeps_what_passes_it_and_nan),
        cmocka_unit_test(top_k_is_what_a_stable_sort_gives),
        cmocka_unit_test(blocks_are_kept_by_their_norms_up_to_ragged_edges),
        cmocka_unit_test(what_a_record_sends_and_leaves_add_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
