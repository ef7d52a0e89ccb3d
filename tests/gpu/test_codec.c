/* gradd_encode and gradd_decode against the CPU's bytes, on whichever driver is found. */
#include <math.h>

#include "tests/gpu/mirror.h"

/* Around a strip, a group and a block, and several blocks. */
static const size_t counts[] = {1, 9, 255, 256, 257, 8191, 8192, 8193, 20000};

static void *allocate(size_t size) {
    void *memory = calloc(1, size);
    assert_non_null(memory);
    return memory;
}

static struct coding random_coding(enum dtype dtype, unsigned bits, size_t count, enum mix mix) {
    const struct coding coding = {allocate(count * dtype_size(dtype)),
                                  allocate(codec_size(count, bits)),
                                  count,
                                  dtype,
                                  bits,
                                  .key = count << 40 | bits,
                                  .widest = 100,
                                  .refused = allocate(sizeof(uint32_t))};
    random_fill(&(uint64_t){count}, mix, dtype, coding.values, count);
    for (size_t i = 600; i < count; i += 5)
        element_set(dtype, coding.values, i, 0);
    return coding;
}

static void coding_free(struct coding coding) {
    free(coding.values);
    free(coding.encoded);
    free(coding.refused);
}

static struct coding mirrored(struct mirror *m, struct coding host) {
    char label[64];
    (void)snprintf(label, sizeof label, "dtype=%d bits=%u count=%zu", host.dtype, host.bits,
                   (size_t)host.count);
    struct coding device = host;
    mirror_clear(m);
    device.values =
        mirror_add(m, host.values, host.count * dtype_size(host.dtype), 0, "values", label);
    device.encoded =
        mirror_add(m, host.encoded, codec_size(host.count, host.bits), 0, "encoded", label);
    device.refused = mirror_add(m, host.refused, sizeof *host.refused, 0, "refused", label);
    mirror_upload(m);
    return device;
}

static void check_round_trip(struct mirror *m, struct coding host) {
    const struct coding device = mirrored(m, host);
    gpu_encode(m->gpu, m->stream, device);
    gpu_decode(m->gpu, m->stream, device);
    codec_encode(widest_isa(), &host, 0, codec_groups(host.count));
    codec_decode(widest_isa(), &host, 0, codec_groups(host.count));
    assert_int_equal(*host.refused, 0);
    mirror_check(m);
    coding_free(host);
}

TEST(the_codes_and_their_values_have_the_cpus_bits) {
    for (enum dtype dtype = 0; dtype < DTYPE_COUNT; dtype++) {
        for (unsigned bits = 2; bits <= 8; bits *= 2) {
            for (size_t c = 0; c < LENGTH(counts); c++)
                check_round_trip(*state, random_coding(dtype, bits, counts[c], MIX_ORDINARY));
            check_round_trip(*state, random_coding(dtype, bits, 1000, MIX_TINY));
        }
    }
}

/* It is in the last group, so that the CPU, which stops there, has written as much as the GPU. */
TEST(a_wild_element_is_refused_whichever_thread_has_it) {
    static const float wild[] = {INFINITY, -INFINITY, NAN, -1000};
    for (size_t i = 0; i < 250; i += 7) {
        const struct coding host = random_coding(i % DTYPE_COUNT, 4, 506, MIX_ORDINARY);
        element_set(host.dtype, host.values, 256 + i, wild[i % LENGTH(wild)]);
        struct mirror *m = *state;
        gpu_encode(m->gpu, m->stream, mirrored(m, host));
        codec_encode(ISA_SCALAR, &host, 0, 2);
        assert_int_equal(*host.refused, 1);
        mirror_check(m);
        coding_free(host);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_codes_and_their_values_have_the_cpus_bits),
        cmocka_unit_test(a_wild_element_is_refused_whichever_thread_has_it),
    };
    return cmocka_run_group_tests(tests, mirror_open, mirror_close);
}
