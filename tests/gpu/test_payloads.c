/* gradd_payload_* on a GPU against the same calls on the CPU, on whichever driver is found. */
#include <gradd.h>
#include <math.h>

#include "tests/c/kernels/encodings.h"
#include "tests/c/kernels/random.h"
#include "tests/gpu/mirror.h"

static gradd_payload_coder *on_cpu, *on_gpu;

static const gradd_dtype dtypes[] = {GRADD_FLOAT32, GRADD_BFLOAT16, GRADD_FLOAT16};

static gradd_encoding request_for(const struct sparse_encoding *encoding) {
    static const char *const values[] = {"fp32", "bf16", "fp16", "int8", "2bit"};
    return (gradd_encoding){
        .codec = encoding->codec->name,
        .values = values[encoding->format.values],
        .gradient = encoding->source.gradient.values,
        .count = encoding->elements,
        .dtype = dtypes[encoding->source.gradient.dtype],
        .plain_indices = !encoding->format.packed,
        .residual = encoding->source.residual,
        .new_residual = encoding->left,
        .threshold = encoding->threshold,
        .k = encoding->k,
        .block_size = encoding->blocks.size,
        .columns = encoding->blocks.columns,
    };
}

/* Every buffer gets the least alignment that it may have. The upload is only queued, so a call
 * that did not follow its stream would read nothing. */
static gradd_code encode_on_gpu(struct mirror *m, const struct encoding_case *made, size_t skew,
                                gradd_payload_info *info) {
    gradd_encoding request = request_for(&made->encoding);
    const size_t size = dtype_size(made->encoding.source.gradient.dtype);
    const size_t floats = request.count * sizeof(float), room = sparse_bound(&made->encoding);
    const bool in_place = request.residual == request.new_residual;
    mirror_clear(m);
    request.gradient =
        mirror_add(m, request.gradient, request.count * size, size, "gradient", made->label);
    request.new_residual =
        mirror_add(m, request.new_residual, floats, 4, "new residual", made->label);
    request.residual = in_place
                           ? request.new_residual
                           : mirror_add(m, request.residual, floats, 4, "residual", made->label);
    void *payload = mirror_add(m, made->payload, room, skew, "payload", made->label);
    request.stream = m->stream;
    mirror_upload(m);
    return gradd_payload_encode(on_gpu, &request, payload, room, info, NULL);
}

static void assert_same_info(const gradd_payload_info *a, const gradd_payload_info *b) {
    assert_int_equal(a->size, b->size);
    assert_int_equal(a->count, b->count);
    assert_int_equal(a->kept, b->kept);
    assert_int_equal(a->dense, b->dense);
    assert_string_equal(a->values, b->values);
}

static size_t check_encoding(struct mirror *m, const struct encoding_case *made, size_t skew) {
    gradd_payload_info got, wanted;
    assert_int_equal(encode_on_gpu(m, made, skew, &got), GRADD_OK);
    const gradd_encoding request = request_for(&made->encoding);
    assert_int_equal(gradd_payload_encode(on_cpu, &request, made->payload,
                                          sparse_bound(&made->encoding), &wanted, NULL),
                     GRADD_OK);
    mirror_check(m);
    assert_same_info(&got, &wanted);
    return wanted.size;
}

/* Returns whether both devices accepted the payload. */
static bool check_decoding(struct mirror *m, const uint8_t *payload, size_t size, size_t count,
                           uint64_t *random, const char *label) {
    const unsigned way = random_below(random, DTYPE_COUNT + 1);
    const enum dtype dtype = way % DTYPE_COUNT;
    const gradd_decoding host = {
        payload, size,          .values = malloc(count * dtype_size(dtype)),
        count,   dtypes[dtype], .add = way == DTYPE_COUNT};
    random_fill(random, MIX_WILD, dtype, host.values, count);
    gradd_decoding device = host;
    mirror_clear(m);
    device.payload = mirror_add(m, payload, size, random_below(random, 4), "payload", label);
    device.values =
        mirror_add(m, host.values, count * dtype_size(dtype), dtype_size(dtype), "values", label);
    device.stream = m->stream;
    mirror_upload(m);
    const gradd_code code = gradd_payload_decode(on_gpu, &device, NULL);
    assert_int_equal(code, gradd_payload_decode(on_cpu, &host, NULL));
    gradd_payload_info got, wanted;
    if (code == GRADD_OK) {
        assert_int_equal(gradd_payload_inspect(on_gpu, &device, &got, NULL), GRADD_OK);
        assert_int_equal(gradd_payload_inspect(on_cpu, &host, &wanted, NULL), GRADD_OK);
        assert_same_info(&got, &wanted);
    }
    mirror_check(m);
    free(host.values);
    return code == GRADD_OK;
}

TEST(payloads_residuals_and_decoded_values_have_the_cpus_bits) {
    for (uint64_t seed = 0; seed < 252; seed++) {
        const struct encoding_case made = encoding_case_new(seed, 2 * CHUNK_ELEMENTS + 500);
        uint64_t random = seed;
        const size_t size = check_encoding(*state, &made, random_below(&random, 4));
        assert_true(check_decoding(*state, made.payload, size, made.encoding.elements, &random,
                                   made.label));
        encoding_case_free(made);
    }
}

/* The block that places records takes one of them per thread and turn. */
TEST(records_are_placed_beyond_one_turn) {
    const size_t count = (size_t)(CUDA_BLOCK_THREADS + 3) * CHUNK_ELEMENTS;
    uint16_t *gradient = calloc(count, sizeof *gradient);
    for (size_t i = 0; i < count; i += 1 + i % 997)
        gradient[i] = (uint16_t)i;
    struct encoding_case made = {{sparse_codec_named("lossless"),
                                  {.gradient = {gradient, .dtype = DTYPE_F16}},
                                  count,
                                  .format = {SPARSE_F16, true}},
                                 .label = "a long tensor"};
    made.payload = calloc(1, sparse_bound(&made.encoding));
    assert_true(check_encoding(*state, &made, 0) < count);
    encoding_case_free(made);
}

TEST(what_is_not_finite_is_refused_and_nothing_is_written) {
    static const float wild[] = {INFINITY, -INFINITY, NAN};
    for (uint64_t seed = 0; seed < 30; seed++) {
        const struct encoding_case made = encoding_case_new(seed, (size_t)2 * CHUNK_ELEMENTS);
        const struct gradient gradient = made.encoding.source.gradient;
        uint64_t random = seed;
        if (!made.encoding.codec->exact) {
            element_set(gradient.dtype, (void *)gradient.values,
                        random_below(&random, made.encoding.elements),
                        wild[seed / 6 % LENGTH(wild)]);
            gradd_payload_info info;
            assert_int_equal(encode_on_gpu(*state, &made, 0, &info), GRADD_INVALID_ARGUMENT);
            assert_true(info.non_finite);
            mirror_check(*state);
        }
        encoding_case_free(made);
    }
}

TEST(a_damaged_payload_fares_as_on_the_cpu) {
    unsigned refused = 0, tried = 0;
    for (uint64_t seed = 0; seed < 150; seed++) {
        const struct encoding_case made = encoding_case_new(seed, CHUNK_ELEMENTS + 500);
        const size_t whole = encoding_case_run(widest_isa(), &made);
        uint8_t *damaged = malloc(whole);
        uint64_t random = seed;
        for (unsigned round = 0; made.encoding.codec->select && round < 6; round++, tried++) {
            const size_t size =
                payload_mutate(&random, memcpy(damaged, made.payload, whole), whole);
            refused +=
                !check_decoding(*state, damaged, size, made.encoding.elements, &random, made.label);
        }
        free(damaged);
        encoding_case_free(made);
    }
    assert_in_range(refused, tried / 4, tried - tried / 10);
}

static int open_coders(void **state) {
    return mirror_open(state) || gradd_payload_open(GRADD_CPU, &on_cpu, NULL) ||
           gradd_payload_open(0, &on_gpu, NULL);
}

static int close_coders(void **state) {
    gradd_payload_close(on_cpu);
    gradd_payload_close(on_gpu);
    return mirror_close(state);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(payloads_residuals_and_decoded_values_have_the_cpus_bits),
        cmocka_unit_test(records_are_placed_beyond_one_turn),
        cmocka_unit_test(what_is_not_finite_is_refused_and_nothing_is_written),
        cmocka_unit_test(a_damaged_payload_fares_as_on_the_cpu),
    };
    return cmocka_run_group_tests(tests, open_coders, close_coders);
}
