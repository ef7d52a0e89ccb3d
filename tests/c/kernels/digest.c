/* Prints an instruction set's name, then a hash of its results for each case of a seeded workload.
 * test_isas.py compares the output between instruction sets and architectures. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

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
    return 0;
}
