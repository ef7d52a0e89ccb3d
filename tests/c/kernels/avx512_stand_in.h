/* The AVX-512F intrinsics that kernels/vec/avx512.h uses, on AVX2, since QEMU has no AVX-512.
 * test_isas.py includes it ahead of the kernels' sources. That tests their loops at sixteen lanes,
 * but not the processor's own instructions. */
#pragma once

#include <immintrin.h>
#include <stdint.h>
#include <stdlib.h>

union wide {
    __m512 floats;
    __m512i integers;
    __m256 float_halves[2];
    __m256i integer_halves[2];
    float f[16];
    int32_t i[16];
    uint32_t u[16];
};

union narrow {
    __m256i whole;
    __m128i halves[2];
    int16_t i[16];
    uint16_t u[16];
    uint8_t bytes[16];
};

#define F(x) ((union wide){.floats = (x)})
#define I(x) ((union wide){.integers = (x)})
#define N(x) ((union narrow){.whole = (x)})

/* Defines a function whose result is `whole` of a union, with each `part[n]` set to `value`. */
#define DEFINE(type, name, parameters, kind, whole, part, count, value)                            \
    static inline type wide_##name parameters {                                                    \
        union kind out;                                                                            \
        for (int n = 0; n < (count); n++)                                                          \
            out.part[n] = (value);                                                                 \
        return out.whole;                                                                          \
    }
#define FLOAT_HALVES(name, parameters, value)                                                      \
    DEFINE(__m512, name, parameters, wide, floats, float_halves, 2, value)
#define FLOAT_LANES(name, parameters, value)                                                       \
    DEFINE(__m512, name, parameters, wide, floats, f, 16, value)
#define INTEGER_HALVES(name, parameters, value)                                                    \
    DEFINE(__m512i, name, parameters, wide, integers, integer_halves, 2, value)
#define INTEGER_LANES(name, parameters, value)                                                     \
    DEFINE(__m512i, name, parameters, wide, integers, i, 16, value)
#define FH(x) (F(x).float_halves[n])
#define IH(x) (I(x).integer_halves[n])
#define OF_TWO(name, half) INTEGER_HALVES(name, (__m512i a, __m512i b), half(IH(a), IH(b)))

FLOAT_LANES(set1_ps, (float x), x)
FLOAT_LANES(loadu_ps, (const float *p), p[n])
FLOAT_LANES(mask_blend_ps, (__mmask16 mask, __m512 a, __m512 b),
            mask >> n & 1 ? F(b).f[n] : F(a).f[n])
FLOAT_LANES(maskz_expand_ps, (__mmask16 mask, __m512 x),
            mask >> n & 1 ? F(x).f[__builtin_popcount(mask & ((1u << n) - 1))] : 0)
FLOAT_HALVES(fmadd_ps, (__m512 a, __m512 b, __m512 c), _mm256_fmadd_ps(FH(a), FH(b), FH(c)))
FLOAT_HALVES(sqrt_ps, (__m512 x), _mm256_sqrt_ps(FH(x)))
FLOAT_HALVES(max_ps, (__m512 a, __m512 b), _mm256_max_ps(FH(a), FH(b)))
FLOAT_HALVES(min_ps, (__m512 a, __m512 b), _mm256_min_ps(FH(a), FH(b)))
FLOAT_HALVES(cvtepi32_ps, (__m512i x), _mm256_cvtepi32_ps(IH(x)))
FLOAT_HALVES(cvtph_ps, (__m256i x), _mm256_cvtph_ps(N(x).halves[n]))
INTEGER_LANES(set1_epi32, (int x), x)
INTEGER_LANES(cvtepi16_epi32, (__m256i x), N(x).i[n])
INTEGER_LANES(cvtepu16_epi32, (__m256i x), N(x).u[n])
INTEGER_LANES(cvtepu8_epi32, (__m128i x), ((union narrow){.halves = {x}}).bytes[n])
INTEGER_HALVES(cvttps_epi32, (__m512 x), _mm256_cvttps_epi32(FH(x)))
INTEGER_HALVES(slli_epi32, (__m512i x, unsigned bits), _mm256_slli_epi32(IH(x), (int)bits))
INTEGER_HALVES(srli_epi32, (__m512i x, unsigned bits), _mm256_srli_epi32(IH(x), (int)bits))
OF_TWO(add_epi32, _mm256_add_epi32)
OF_TWO(sub_epi32, _mm256_sub_epi32)
OF_TWO(mullo_epi32, _mm256_mullo_epi32)
OF_TWO(max_epi32, _mm256_max_epi32)
OF_TWO(min_epi32, _mm256_min_epi32)
DEFINE(__m256i, cvtepi32_epi16, (__m512i x), narrow, whole, u, 16, (uint16_t)I(x).u[n])
DEFINE(__m128i, cvtepi32_epi8, (__m512i x), narrow, halves[0], bytes, 16, (uint8_t)I(x).u[n])

static inline void wide_storeu_ps(float *p, __m512 x) {
    for (int n = 0; n < 2; n++)
        _mm256_storeu_ps(p + 8 * n, FH(x));
}

static inline void wide_stream_ps(float *p, __m512 x) {
    if ((uintptr_t)p % sizeof x) /* the instruction faults */
        abort();
    wide_storeu_ps(p, x);
}

static inline __m512 wide_maskz_compress_ps(__mmask16 mask, __m512 x) {
    union wide out = {0};
    for (int n = 0, kept = 0; n < 16; n++)
        if (mask >> n & 1)
            out.u[kept++] = F(x).u[n];
    return out.floats;
}

static inline __mmask16 wide_cmpgt_epi32_mask(__m512i a, __m512i b) {
    unsigned mask = 0;
    for (int n = 0; n < 16; n++)
        mask |= (unsigned)(I(a).i[n] > I(b).i[n]) << n;
    return (__mmask16)mask;
}

static inline int32_t wide_extreme(__m512i x, int greatest) {
    int32_t found = I(x).i[0];
    for (int n = 1; n < 16; n++)
        if ((I(x).i[n] > found) == greatest)
            found = I(x).i[n];
    return found;
}

#undef F
#undef I
#undef N
#undef DEFINE

/* These two take constants, so the compiler's own may be macros too. */
#undef _mm512_cmp_ps_mask
#undef _mm512_cvtps_ph
#define HALF(x, n) ((union wide){.floats = (x)}.float_halves[n])
#define COMPARED(a, b, how, n) _mm256_movemask_ps(_mm256_cmp_ps(HALF(a, n), HALF(b, n), how))
#define _mm512_cmp_ps_mask(a, b, how)                                                              \
    ((__mmask16)(COMPARED(a, b, how, 0) | COMPARED(a, b, how, 1) << 8))
#define _mm512_cvtps_ph(x, how)                                                                    \
    _mm256_setr_m128i(_mm256_cvtps_ph(HALF(x, 0), how), _mm256_cvtps_ph(HALF(x, 1), how))

#undef _mm512_setr_epi32
#define _mm512_setr_epi32(...) ((union wide){.i = {__VA_ARGS__}}.integers)
#define _mm512_castps_si512(x) ((__m512i)(x))
#define _mm512_castsi512_ps(x) ((__m512)(x))
#define _mm512_and_si512(a, b) ((a) & (b))
#define _mm512_or_si512(a, b) ((a) | (b))
#define _mm512_xor_si512(a, b) ((a) ^ (b))
#define _mm512_kortestz(a, b) (!((a) | (b)))
#define _mm512_reduce_max_epi32(x) wide_extreme(x, 1)
#define _mm512_reduce_min_epi32(x) wide_extreme(x, 0)
#define _mm512_add_epi32 wide_add_epi32
#define _mm512_cmpgt_epi32_mask wide_cmpgt_epi32_mask
#define _mm512_cvtepi16_epi32 wide_cvtepi16_epi32
#define _mm512_cvtepi32_epi16 wide_cvtepi32_epi16
#define _mm512_cvtepi32_epi8 wide_cvtepi32_epi8
#define _mm512_cvtepi32_ps wide_cvtepi32_ps
#define _mm512_cvtepu16_epi32 wide_cvtepu16_epi32
#define _mm512_cvtepu8_epi32 wide_cvtepu8_epi32
#define _mm512_cvtph_ps wide_cvtph_ps
#define _mm512_cvttps_epi32 wide_cvttps_epi32
#define _mm512_fmadd_ps wide_fmadd_ps
#define _mm512_loadu_ps wide_loadu_ps
#define _mm512_mask_blend_ps wide_mask_blend_ps
#define _mm512_maskz_compress_ps wide_maskz_compress_ps
#define _mm512_maskz_expand_ps wide_maskz_expand_ps
#define _mm512_max_epi32 wide_max_epi32
#define _mm512_max_ps wide_max_ps
#define _mm512_min_epi32 wide_min_epi32
#define _mm512_min_ps wide_min_ps
#define _mm512_mullo_epi32 wide_mullo_epi32
#define _mm512_set1_epi32 wide_set1_epi32
#define _mm512_set1_ps wide_set1_ps
#define _mm512_slli_epi32 wide_slli_epi32
#define _mm512_sqrt_ps wide_sqrt_ps
#define _mm512_srli_epi32 wide_srli_epi32
#define _mm512_storeu_ps wide_storeu_ps
#define _mm512_stream_ps wide_stream_ps
#define _mm512_sub_epi32 wide_sub_epi32
