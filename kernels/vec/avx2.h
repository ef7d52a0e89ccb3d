/* The vocabulary of scalar.h for AVX2 with FMA and F16C. */
#pragma once

#include <immintrin.h>
#include <stdbool.h>
#include <stdint.h>

enum { VEC_WIDTH = 8 };
typedef __m256 vf;
typedef __m256i vi;
typedef __m256 vm;

static inline vf v_set(float x) { return _mm256_set1_ps(x); }
static inline vf v_load(const float *p) { return _mm256_loadu_ps(p); }
static inline void v_store(float *p, vf x) { _mm256_storeu_ps(p, x); }
static inline vf v_fma(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
static inline vf v_sqrt(vf x) { return _mm256_sqrt_ps(x); }
static inline vm v_greater(vf a, vf b) { return _mm256_cmp_ps(a, b, _CMP_GT_OQ); }
static inline vm v_equal(vf a, vf b) { return _mm256_cmp_ps(a, b, _CMP_EQ_OQ); }
static inline vf v_select(vm mask, vf yes, vf no) { return _mm256_blendv_ps(no, yes, mask); }

static inline bool v_any_nan(vf a, vf b, vf c, vf d) {
    const vm either =
        _mm256_or_ps(_mm256_cmp_ps(a, b, _CMP_UNORD_Q), _mm256_cmp_ps(c, d, _CMP_UNORD_Q));
    return _mm256_movemask_ps(either);
}

static inline vi v_bits(vf x) { return _mm256_castps_si256(x); }
static inline vf v_from_bits(vi bits) { return _mm256_castsi256_ps(bits); }

static inline vi vi_set(uint32_t x) { return _mm256_set1_epi32((int)x); }
static inline vi vi_add(vi a, vi b) { return _mm256_add_epi32(a, b); }

static inline __m128i load_halves(const uint16_t *p) { return _mm_loadu_si128((const void *)p); }

/* Each lane must be below 2^16. */
static inline void store_halves(uint16_t *p, vi x) {
    _mm_storeu_si128((void *)p,
                     _mm_packus_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1)));
}

static inline vi vi_load_low(const uint16_t *p) { return _mm256_cvtepi16_epi32(load_halves(p)); }
static inline vi vi_load_high(const uint16_t *p) { return _mm256_slli_epi32(vi_load_low(p), 16); }
static inline void vi_store_high(uint16_t *p, vi x) { store_halves(p, _mm256_srli_epi32(x, 16)); }
static inline void vi_store_low(uint16_t *p, vi x) {
    store_halves(p, _mm256_and_si256(x, vi_set(0xffff)));
}

static inline __m128i to_f16(vf x) { return _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
static inline vf v_load_f16(const uint16_t *p) { return _mm256_cvtph_ps(load_halves(p)); }
static inline void v_store_f16(uint16_t *p, vf x) { _mm_storeu_si128((void *)p, to_f16(x)); }
static inline vf v_round_f16(vf x) { return _mm256_cvtph_ps(to_f16(x)); }
