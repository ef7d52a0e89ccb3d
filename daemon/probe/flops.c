/* Chains of multiply-adds in registers: enough of them to fill every unit's pipeline. */
#include <math.h>

#include "common/util.h"
#include "daemon/probe/prober.h"
#include "kernels/kernels.h"

enum { ROUNDS = 1 << 17, PASSES = 32 };
#define SECONDS 0.02

#define UNROLLED _Pragma("GCC unroll 16")
#define UNCHECKED __attribute__((noinline, no_sanitize("address", "undefined")))

/* Each returns the operations that it did. The compiler fuses them, where the target can. */
#define DEFINE_CHAINS(name, lanes, chains)                                                         \
    UNCHECKED static double name(void) {                                                           \
        typedef float vector __attribute__((vector_size((lanes) * sizeof(float))));                \
        volatile float unknown = 0.5F;                                                             \
        const vector half = (vector){0} + unknown;                                                 \
        vector sums[chains];                                                                       \
        UNROLLED for (int i = 0; i < (chains); i++) sums[i] = half + (float)i;                     \
        for (int round = 0; round < ROUNDS; round++) {                                             \
            UNROLLED for (int i = 0; i < (chains); i++) sums[i] = sums[i] * half + half;           \
        }                                                                                          \
        UNROLLED for (int i = 1; i < (chains); i++) sums[0] += sums[i];                            \
        volatile vector kept = sums[0];                                                            \
        (void)kept;                                                                                \
        return 2.0 * ROUNDS * (lanes) * (chains);                                                  \
    }

#ifdef __x86_64__
__attribute__((target("avx2,fma"))) static double chains_avx2(void);
__attribute__((target("avx512f"))) static double chains_avx512(void);
DEFINE_CHAINS(chains_plain, 4, 12)
DEFINE_CHAINS(chains_avx2, 8, 12)
DEFINE_CHAINS(chains_avx512, 16, 16)
#else
DEFINE_CHAINS(chains_plain, 4, 16)
#endif

/* On the widest set, whatever GRADD_ISA says: it is the trainer that will multiply. */
double prober_flops(void) {
    double (*chains)(void) = chains_plain;
#ifdef __x86_64__
    if (isa_supported(ISA_AVX2))
        chains = isa_supported(ISA_AVX512) ? chains_avx512 : chains_avx2;
#endif
    double best = 0;
    const double until = monotonic_seconds() + SECONDS;
    for (int pass = 0; pass < PASSES && (!pass || monotonic_seconds() < until); pass++) {
        const double started = monotonic_seconds();
        const double operations = chains();
        best = fmax(best, operations / (monotonic_seconds() - started));
    }
    return best;
}
