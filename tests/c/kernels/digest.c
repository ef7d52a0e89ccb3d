/* Prints an instruction set's name, then a hash of its results for each case of a seeded workload.
 * test_isas.py compares the output between instruction sets and architectures. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/activations/codec.h"
#include "tests/c/kernels/encodings.h"
#include "tests/c/kernels/tensor.h"

static void print_case(struct tensor_spec spec, enum isa isa) {
    printf("%016" PRIx64 " %s\n", tensor_exercise(spec, isa), spec_label(&spec));
}

static void print_cases(enum isa isa, enum state_format format) {
    uint64_t random = 1 + format;
    uint64_t seed = (uint64_t)format << 32;
    for (enum mix mix = 0; mix < MIX_COUNT; mix++) {
        for (unsigned c = 0; c < COMBINATIONS; c++) {
            struct tensor_spec spec =
                with_combination((struct tensor_spec){.format = format, .mix = mix}, c);
            for (spec.recipe = recipes; spec.recipe->rule; spec.recipe++) {
                spec.count = 17 + random_below(&random, 200);
                spec.misalignment = random_below(&random, 16);
                spec.seed = seed++;
                print_case(spec, isa);
            }
            spec.recipe = full_recipes;
            spec.count = CHUNK_ELEMENTS - c;
            print_case(spec, isa);
        }
    }
}

static uint64_t fold(uint64_t hash, const void *data, size_t size) {
    for (size_t i = 0; i < size; i++)
        hash = (hash ^ ((const unsigned char *)data)[i]) * 0x100000001b3U;
    return hash;
}

static void print_codec_case(enum isa isa, enum mix mix, enum dtype dtype, unsigned bits) {
    enum { COUNT = 1000 };
    float values[COUNT];
    float encoded[COUNT];
    uint32_t refused = 0;
    random_fill(&(uint64_t){bits}, mix, dtype, values, COUNT);
    memset(values, 0, 40);
    const struct coding coding = {values, encoded, COUNT, dtype, bits, 1, 100, &refused};
    codec_encode(isa, &coding, 0, codec_groups(COUNT));
    codec_decode(isa, &coding, 0, codec_groups(COUNT));
    const uint64_t codes = fold(refused, encoded, codec_size(COUNT, bits));
    printf("%016" PRIx64 " codec mix=%d dtype=%d bits=%u\n",
           fold(codes, values, COUNT * dtype_size(dtype)), mix, dtype, bits);
}

static void print_payload_case(enum isa isa, uint64_t seed) {
    const struct encoding_case made = encoding_case_new(seed, CHUNK_ELEMENTS + 500);
    const size_t count = made.encoding.elements, size = encoding_case_run(isa, &made);
    uint64_t hash = fold(seed, made.payload, size);
    if (made.encoding.left)
        hash = fold(hash, made.encoding.left, count * sizeof(float));
    float *values = calloc(count, sizeof *values);
    for (unsigned way = 0; way <= DTYPE_COUNT; way++) { /* the last adds */
        hash += !sparse_decode(isa, made.payload, size, count, way % DTYPE_COUNT,
                               way == DTYPE_COUNT, values);
        hash = fold(hash, values, count * sizeof *values);
    }
    printf("%016" PRIx64 " %s\n", hash, made.label);
    free(values);
    encoding_case_free(made);
}

int main(int argc, char **argv) {
    enum isa isa = isa_best(ISA_COUNT - 1);
    if (argc != 2 || (strcmp(argv[1], "best") != 0 && !isa_parse(argv[1], &isa))) {
        (void)fputs("usage: kernel_digest best|scalar|neon|avx2|avx512\n", stderr);
        return 2;
    }
    if (!isa_supported(isa)) {
        (void)fprintf(stderr, "kernel_digest: %s is not supported here\n", isa_name(isa));
        return 1;
    }
    printf("%s\n", isa_name(isa));
    for (enum state_format format = 0; format < STATE_FORMATS; format++)
        print_cases(isa, format);
    for (enum mix mix = MIX_ORDINARY; mix <= MIX_TINY; mix++)
        for (enum dtype dtype = 0; dtype < DTYPE_COUNT; dtype++)
            for (unsigned bits = 2; bits <= 8; bits *= 2)
                print_codec_case(isa, mix, dtype, bits);
    for (uint64_t seed = 0; seed < 180; seed++)
        print_payload_case(isa, seed);
    return 0;
}
