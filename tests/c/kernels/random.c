#include "tests/c/kernels/random.h"

#include "tests/c/kernels/formats.h"

/* The high half of Knuth's MMIX generator. */
static uint32_t next(uint64_t *state) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(*state >> 32);
}

uint32_t random_below(uint64_t *state, uint32_t bound) {
    return (uint32_t)((uint64_t)next(state) * bound >> 32);
}

static const struct layout {
    unsigned width, fraction_bits;
} layouts[DTYPE_COUNT] = {[DTYPE_F32] = {32, 23}, [DTYPE_BF16] = {16, 7}, [DTYPE_F16] = {16, 10}};

static uint32_t draw_magnitude(uint64_t *state, enum mix mix, struct layout layout) {
    const uint32_t sign = 1U << (layout.width - 1);
    const uint32_t binade = 1U << layout.fraction_bits;
    const uint32_t one = sign / 2 - binade;
    const uint32_t infinity = sign - binade;
    if (mix == MIX_TINY)
        return random_below(state, 3 * binade);
    /* Mostly ordinary, or NaN would soon be all that is left to compare. */
    if (mix == MIX_ORDINARY || random_below(state, 4) > 0)
        return one + binade - 1 - random_below(state, 6 * binade);
    if (random_below(state, 2))
        return random_below(state, sign);
    const uint32_t signalling_nan = infinity + 1;
    const uint32_t quiet_nan = infinity + binade / 2 + 5;
    const uint32_t edges[] = {
        0, 0, 1, binade - 1, binade, infinity - 1, infinity, signalling_nan, quiet_nan, sign - 1};
    return edges[random_below(state, sizeof edges / sizeof *edges)];
}

void random_fill(uint64_t *state, enum mix mix, enum dtype dtype, void *array, size_t count) {
    const struct layout layout = layouts[dtype];
    for (size_t i = 0; i < count; i++) {
        const uint32_t sign = random_below(state, 2) << (layout.width - 1);
        const uint32_t bits = sign | draw_magnitude(state, mix, layout);
        if (dtype == DTYPE_F32)
            ((float *)array)[i] = bits_float(bits);
        else
            ((uint16_t *)array)[i] = (uint16_t)bits;
    }
}
