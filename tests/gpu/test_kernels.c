/* The CUDA kernels of the step against the scalar ones, bit for bit, on any driver. */
#include <float.h>
#include <math.h>

#include "tests/gpu/mirror.h"

enum { MAX_PIECES = 600, MAX_CHUNKS = 1024, PATTERNS = 1 << 16 };

/* Elements that a warp takes by groups, and some more that it takes one by one. */
enum { BODY_AND_TAIL = 256 + 37 };

/* Tensors of one rule that share each launch, as one piece each. */
struct batch {
    struct mirror *mirror;
    size_t count;
    struct tensor tensors[MAX_PIECES];
    struct cuda_piece pieces[MAX_PIECES];
    double chunk_sums[MAX_CHUNKS];
    enum { SUM_APART, SUM_IN_PLACE, SUM_EVERY_THIRD } sums;
};

static const float FACTOR = 0.7F;

static struct batch *batch_new(void **state) {
    struct batch *b = calloc(1, sizeof *b);
    assert_non_null(b);
    b->mirror = *state;
    return b;
}

static struct tensor *batch_add(struct batch *b, struct tensor_spec spec) {
    assert_true(b->count < MAX_PIECES);
    spec.seed = spec.count * MAX_PIECES + b->count;
    struct tensor *t = &b->tensors[b->count++];
    *t = tensor_new(spec);
    t->unscale = 0.3F + (float)(b->count % 3);
    t->factor = FACTOR;
    return t;
}

static void batch_free(struct batch *b) {
    for (size_t i = 0; i < b->count; i++)
        tensor_free(&b->tensors[i]);
    free(b);
}

/* Where tensor `i` is accumulated, or null if it is left out. */
static float *sum_of(const struct batch *b, size_t i) {
    const struct tensor *t = &b->tensors[i];
    if (b->sums == SUM_EVERY_THIRD && i % 3 > 0)
        return NULL;
    return b->sums == SUM_IN_PLACE && t->accumulated ? t->accumulated : t->sum;
}

static struct cuda_piece mirror_tensor(struct mirror *m, const struct tensor *t, const float *sum,
                                       uint64_t step) {
    const struct tensor_spec *spec = &t->spec;
    const char *label = spec_label(spec);
#define MIRROR(buffer, size) mirror_add(m, t->buffer, (size)*spec->count, 0, #buffer, label)
    struct cuda_piece piece = {.count = spec->count};
    struct update *u = &piece.update;
    u->weights = MIRROR(weights, dtype_size(spec->dtype));
    u->master = MIRROR(master, master_size(spec->dtype));
    u->dtype = spec->dtype;
    u->format = spec->format;
    u->noise_key = kernel_noise_key(spec->seed, step, 0);
    for (unsigned s = 0; s < RULE_MAX_SLOTS; s++) {
        u->slots[s] = t->slots[s] ? MIRROR(slots[s], sizeof(float))
                                  : MIRROR(small[s], state_size(spec->format));
        u->scales[s] = mirror_add(m, t->scales[s], tensor_blocks(t), s, "scales", label);
    }
    float *accumulated = MIRROR(accumulated, sizeof(float));
    u->gradient = (struct gradient){MIRROR(values, dtype_size(spec->gradient_dtype)), accumulated,
                                    spec->gradient_dtype, t->unscale};
    u->factor = NAN; /* must not be read */
    u->coefficients = rule_prepare(t->rule, &t->hypers, step);
    piece.sum = sum && sum == t->accumulated ? accumulated : NULL;
    if (sum == t->sum)
        piece.sum = MIRROR(sum, sizeof(float));
#undef MIRROR
    return piece;
}

static struct cuda_pass batch_upload(struct batch *b, uint64_t step) {
    struct mirror *m = b->mirror;
    mirror_clear(m);
    struct cuda_pass pass = {.piece_count = b->count, .factor = FACTOR};
    for (size_t i = 0; i < b->count; i++) {
        b->pieces[i] = mirror_tensor(m, &b->tensors[i], sum_of(b, i), step);
        b->pieces[i].first_chunk = pass.chunk_count;
        pass.chunk_count += divide_up(b->pieces[i].count, CHUNK_ELEMENTS);
    }
    assert_true(pass.chunk_count <= MAX_CHUNKS);
    memset(b->chunk_sums, 0xee, sizeof b->chunk_sums);
    pass.pieces = mirror_add(m, b->pieces, b->count * sizeof *b->pieces, 0, "pieces", "the pass");
    pass.chunk_sums =
        mirror_add(m, b->chunk_sums, pass.chunk_count * sizeof(double), 0, "sums", "the pass");
    mirror_upload(m);
    return pass;
}

static void check_update(struct batch *b, uint64_t step) {
    gpu_update(b->mirror->gpu, b->mirror->stream, b->tensors->rule, b->tensors->spec.format,
               batch_upload(b, step));
    for (size_t i = 0; i < b->count; i++)
        tensor_update(&b->tensors[i], ISA_SCALAR, step);
    mirror_check(b->mirror);
}

static void check_accumulate(struct batch *b) {
    gpu_accumulate(b->mirror->gpu, b->mirror->stream, batch_upload(b, 1));
    for (size_t i = 0; i < b->count; i++) {
        const struct gradient gradient = tensor_gradient(&b->tensors[i], 0);
        if (sum_of(b, i))
            kernel_accumulate(ISA_SCALAR, &gradient, sum_of(b, i), b->tensors[i].spec.count);
    }
    mirror_check(b->mirror);
}

static void check_sum_squares(struct batch *b) {
    gpu_sum_squares(b->mirror->gpu, b->mirror->stream, batch_upload(b, 1));
    double *sum = b->chunk_sums;
    for (const struct tensor *t = b->tensors; t < b->tensors + b->count; t++) {
        for (size_t at = 0; at < t->spec.count; at += CHUNK_ELEMENTS) {
            const struct gradient gradient = tensor_gradient(t, at);
            *sum++ = kernel_sum_squares(ISA_SCALAR, &gradient,
                                        min_u64(t->spec.count - at, CHUNK_ELEMENTS));
        }
    }
    mirror_check(b->mirror);
}

/* A first step, and a later one on the state that it left. */
static void check_updates_and_free(struct batch *b) {
    check_update(b, 1);
    for (size_t i = 0; i < b->count; i++)
        tensor_next_gradient(&b->tensors[i]);
    check_update(b, 1000);
    batch_free(b);
}

static void check_all_and_free(struct batch *b) {
    check_sum_squares(b);
    check_accumulate(b);
    check_updates_and_free(b);
}

/* Each launch mixes all of a rule's options. MIX_WILD brings the special values. */
TEST(every_rule_option_dtype_and_special_value_matches) {
    for (size_t r = 0; rule_at(r); r++) {
        for (enum mix mix = 0; mix < MIX_COUNT; mix++) {
            struct batch *b = batch_new(state);
            struct tensor_spec spec = {.mix = mix, .count = BODY_AND_TAIL};
            for (spec.recipe = recipes; spec.recipe->rule; spec.recipe++)
                if (rule_find(spec.recipe->rule) == rule_at(r))
                    for (unsigned c = 0; c < COMBINATIONS; c++)
                        batch_add(b, with_combination(spec, c));
            assert_true(b->count > 0);
            check_all_and_free(b);
        }
    }
}

TEST(every_short_length_matches) {
    for (unsigned c = 0; c < DTYPE_COUNT; c++) {
        struct batch *b = batch_new(state);
        struct tensor_spec spec = {.recipe = full_recipes, .dtype = c, .gradient_dtype = c};
        for (spec.count = 1; spec.count <= 520; spec.count++)
            batch_add(b, spec);
        check_all_and_free(b);
    }
}

TEST(lengths_around_a_block_and_a_chunk_match) {
    static const size_t counts[] = {2047, 2048, 2049, 2304, 4095, 4096, 4097, 8192, 12288 + 2500};
    for (unsigned c = 0; c < COMBINATIONS; c++) {
        struct batch *b = batch_new(state);
        for (size_t i = 0; i < LENGTH(counts); i++)
            batch_add(b, with_combination(
                             (struct tensor_spec){.recipe = full_recipes, .count = counts[i]}, c));
        check_all_and_free(b);
    }
}

TEST(small_state_matches_for_every_rule_option_dtype_and_special_value) {
    for (enum state_format format = STATE_BF16; format < STATE_FORMATS; format++) {
        for (size_t r = 0; rule_at(r); r++) {
            struct batch *b = batch_new(state);
            struct tensor_spec spec = {.format = format, .count = BODY_AND_TAIL};
            for (spec.recipe = recipes; spec.recipe->rule; spec.recipe++) {
                for (unsigned c = 0; c < COMBINATIONS && rule_find(spec.recipe->rule) == rule_at(r);
                     c++) {
                    spec.mix = (c + c / MIX_COUNT + (size_t)(spec.recipe - recipes)) % MIX_COUNT;
                    batch_add(b, with_combination(spec, c));
                }
            }
            check_updates_and_free(b);
        }
    }
}

TEST(small_state_matches_at_lengths_around_its_blocks) {
    static const size_t counts[] = {1,   31,  33,   63,   64,   65,   191,  255,         256,
                                    257, 511, 2047, 2049, 2304, 4096, 4097, 12288 + 2500};
    for (enum state_format format = STATE_BF16; format < STATE_FORMATS; format++) {
        struct batch *b = batch_new(state);
        struct tensor_spec spec = {.recipe = full_recipes, .format = format};
        for (size_t i = 0; i < LENGTH(counts); i++) {
            spec.count = counts[i];
            for (spec.dtype = 0; spec.dtype < DTYPE_COUNT; spec.dtype++)
                batch_add(b, spec);
        }
        check_updates_and_free(b);
    }
}

/* A search goes wrong at particular lengths of the table. */
TEST(every_chunk_finds_its_piece) {
    uint64_t random = 1;
    for (size_t pieces = 1; pieces <= 35; pieces++) {
        struct batch *b = batch_new(state);
        while (b->count < pieces) {
            const uint32_t longest = random_below(&random, 5) ? 100 : 3 * CHUNK_ELEMENTS;
            const struct tensor_spec spec = {.recipe = full_recipes,
                                             .count = 1 + random_below(&random, longest)};
            batch_add(b, with_combination(spec, random_below(&random, COMBINATIONS)));
        }
        check_all_and_free(b);
    }
}

/* Long enough for several blocks of the norm. */
TEST(one_long_piece_matches) {
    struct batch *b = batch_new(state);
    batch_add(b, (struct tensor_spec){.recipe = full_recipes,
                                      .dtype = DTYPE_BF16,
                                      .gradient_dtype = DTYPE_BF16,
                                      .count = 130 * CHUNK_ELEMENTS + 5});
    check_all_and_free(b);
}

static struct batch *gradients_of_every_kind(void **state, enum mix mix, size_t count) {
    struct batch *b = batch_new(state);
    struct tensor_spec spec = {.recipe = full_recipes, .mix = mix, .count = count};
    for (spec.gradient_dtype = 0; spec.gradient_dtype < DTYPE_COUNT; spec.gradient_dtype++)
        for (spec.source = 0; spec.source < SOURCE_COUNT; spec.source++)
            batch_add(b, spec);
    return b;
}

TEST(accumulation_works_in_place_and_leaves_pieces_out) {
    struct batch *b = gradients_of_every_kind(state, MIX_WILD, CHUNK_ELEMENTS + BODY_AND_TAIL);
    b->sums = SUM_IN_PLACE;
    check_accumulate(b);
    b->sums = SUM_EVERY_THIRD;
    check_accumulate(b);
    batch_free(b);
}

/* Hardware converts fp16 by instructions of its own. */
TEST(every_16_bit_pattern_matches_as_a_gradient_and_as_a_weight) {
    struct batch *b = batch_new(state);
    for (enum dtype dtype = DTYPE_BF16; dtype <= DTYPE_F16; dtype++) {
        const struct tensor *t = batch_add(b, (struct tensor_spec){.recipe = full_recipes,
                                                                   .dtype = dtype,
                                                                   .gradient_dtype = dtype,
                                                                   .count = PATTERNS});
        for (size_t i = 0; i < PATTERNS; i++) {
            ((uint16_t *)t->values)[i] = (uint16_t)i;
            ((uint16_t *)t->weights)[i] = (uint16_t)(i * 40503);
        }
    }
    check_all_and_free(b);
}

static void set_gradient(const struct tensor *t, size_t i, float value) {
    if (t->accumulated)
        t->accumulated[i] = value;
    else
        element_set(t->spec.gradient_dtype, t->values, i, value);
}

TEST(the_norm_is_finite_where_fp32_would_overflow) {
    struct batch *b = gradients_of_every_kind(state, MIX_ORDINARY, CHUNK_ELEMENTS + BODY_AND_TAIL);
    for (const struct tensor *t = b->tensors; t < b->tensors + b->count; t++) {
        const bool narrow = !t->accumulated && t->spec.gradient_dtype == DTYPE_F16;
        for (size_t i = 0; i < t->spec.count; i += 3)
            set_gradient(t, i, narrow ? 65504 : 1e30F + 1e27F * (float)i);
    }
    check_sum_squares(b);
    assert_true(b->chunk_sums[0] > FLT_MAX);
    for (size_t c = 0; c < 2 * b->count; c++)
        assert_true(isfinite(b->chunk_sums[c]));
    batch_free(b);
}

TEST(the_norm_shows_a_non_finite_element_anywhere) {
    static const float poisons[] = {INFINITY, -INFINITY, NAN, -NAN};
    for (unsigned c = 0; c < COMBINATIONS; c += DTYPE_COUNT) {
        struct batch *b = batch_new(state);
        const struct tensor_spec spec = {.recipe = full_recipes, .count = BODY_AND_TAIL};
        for (size_t i = 0; i < spec.count; i++)
            set_gradient(batch_add(b, with_combination(spec, c)), i, poisons[i % LENGTH(poisons)]);
        check_sum_squares(b);
        for (size_t i = 0; i < b->count; i++)
            assert_false(isfinite(b->chunk_sums[i]));
        batch_free(b);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_rule_option_dtype_and_special_value_matches),
        cmocka_unit_test(every_short_length_matches),
        cmocka_unit_test(lengths_around_a_block_and_a_chunk_match),
        cmocka_unit_test(small_state_matches_for_every_rule_option_dtype_and_special_value),
        cmocka_unit_test(small_state_matches_at_lengths_around_its_blocks),
        cmocka_unit_test(every_chunk_finds_its_piece),
        cmocka_unit_test(one_long_piece_matches),
        cmocka_unit_test(accumulation_works_in_place_and_leaves_pieces_out),
        cmocka_unit_test(every_16_bit_pattern_matches_as_a_gradient_and_as_a_weight),
        cmocka_unit_test(the_norm_is_finite_where_fp32_would_overflow),
        cmocka_unit_test(the_norm_shows_a_non_finite_element_anywhere),
    };
    return cmocka_run_group_tests(tests, mirror_open, mirror_close);
}
