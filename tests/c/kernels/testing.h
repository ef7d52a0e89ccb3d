/* What every test of the kernels includes. */
#pragma once

/* CMocka needs these first. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "tests/c/kernels/formats.h"
#include "tests/c/kernels/tensor.h"

#define TEST(name) static void name(void **state __attribute__((unused)))

#define LENGTH(array) (sizeof(array) / sizeof *(array))

static inline enum isa next_supported(enum isa isa) {
    do
        isa++;
    while (isa < ISA_COUNT && !isa_supported(isa));
    return isa;
}

#define FOR_EACH_ISA(isa)                                                                          \
    for (enum isa isa = ISA_SCALAR; (isa) < ISA_COUNT; (isa) = next_supported(isa))

static inline enum isa widest_isa(void) { return isa_best(ISA_COUNT - 1); }
