/* Chooses a variant, and lets the scalar one finish each tail: it yields the same bits. */
#include "kernels/kernels.h"

#include <string.h>

#include "kernels/lanes.h"
#include "kernels/variant.h"

static const char *const names[ISA_COUNT] = {"scalar", "neon", "avx2", "avx512"};

static const struct variant *const variants[ISA_COUNT] = {
    [ISA_SCALAR] = &variant_scalar,
#if defined(__x86_64__)
    [ISA_AVX2] = &variant_avx2,
    [ISA_AVX512] = &variant_avx512,
#elif defined(__aarch64__)
    [ISA_NEON] = &variant_neon,
#endif
};

const char *isa_name(enum isa isa) { return names[isa]; }

bool isa_parse(const char *name, enum isa *out) {
    for (enum isa isa = 0; isa < ISA_COUNT; isa++) {
        if (strcmp(name, names[isa]) == 0) {
            *out = isa;
            return true;
        }
    }
    return false;
}

bool isa_supported(enum isa isa) {
#if defined(__x86_64__)
    /* These also ask whether the kernel saves the registers. F16C is older than AVX2. */
    if (isa == ISA_AVX2)
        return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (isa == ISA_AVX512)
        return __builtin_cpu_supports("avx512f");
#endif
    return variants[isa] != NULL;
}

enum isa isa_best(enum isa cap) {
    while (cap > ISA_SCALAR && !isa_supported(cap))
        cap--;
    return cap;
}

void kernel_update(enum isa isa, const struct rule *rule, const struct update *update,
                   size_t count) {
    const size_t index = rule_index(rule);
    const size_t body = count & ~(variants[isa]->width - 1);
    variants[isa]->update[index](update, 0, body);
    if (body < count)
        variant_scalar.update[index](update, body, count);
}

void kernel_accumulate(enum isa isa, const struct gradient *gradient, float *sum, size_t count) {
    const size_t body = count & ~(variants[isa]->width - 1);
    variants[isa]->accumulate(gradient, sum, 0, body);
    variant_scalar.accumulate(gradient, sum, body, count);
}

double kernel_sum_squares(enum isa isa, const struct gradient *gradient, size_t count) {
    float lanes[SUM_LANES] = {0};
    const size_t body = count - count % SUM_LANES;
    variants[isa]->sum_squares(gradient, lanes, 0, body);
    if (body < count)
        variant_scalar.sum_squares(gradient, lanes, body, count);
    return total_of_lanes(lanes, gradient, count);
}
