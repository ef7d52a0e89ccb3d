/* The vocabulary of scalar.h for AVX-512F. */
#pragma once

#include <immintrin.h>
#include <stdbool.h>
#include <stdint.h>

#include "kernels/vec/halves256.h"

enum { VEC_WIDTH = 16 };
typedef __m512 vf;
typedef __m512i vi;
typedef __mmask16 vm;

static inline vf v_set(float x) { return _mm512_set1_ps(x); }
static inline vf v_load(const float *p) { return _mm512_loadu_ps(p); }
static inline void v_store(float *p, vf x) { _mm512_storeu_ps(p, x); }
static inline vf v_fma(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
static inline vf v_sqrt(vf x) { return _mm512_sqrt_ps(x); }
static inline vm v_greater(vf a, vf b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }
static inline vm v_equal(vf a, vf b) { return _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ); }
static inline vf v_select(vm mask, vf yes, vf no) { return _mm512_mask_blend_ps(mask, no, yes); }
static inline vf v_max(vf a, vf b) { return _mm512_max_ps(a, b); }
static inline vf v_min(vf a, vf b) { return _mm512_min_ps(a, b); }

static inline bool v_any_nan(vf a, vf b, vf c, vf d) {
    return !_mm512_kortestz(_mm512_cmp_ps_mask(a, b, _CMP_UNORD_Q),
                            _mm512_cmp_ps_mask(c, d, _CMP_UNORD_Q));
}

static inline vi v_bits(vf x) { return _mm512_castps_si512(x); }
static inline vf v_from_bits(vi bits) { return _mm512_castsi512_ps(bits); }

static inline vi vi_set(uint32_t x) { return _mm512_set1_epi32((int)x); }
static inline vi vi_lanes(void) {
    return _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
}
static inline vi vi_add(vi a, vi b) { return _mm512_add_epi32(a, b); }
static inline vi vi_sub(vi a, vi b) { return _mm512_sub_epi32(a, b); }
static inline vi vi_mul(vi a, vi b) { return _mm512_mullo_epi32(a, b); }
static inline vi vi_and(vi a, vi b) { return _mm512_and_si512(a, b); }
static inline vi vi_or(vi a, vi b) { return _mm512_or_si512(a, b); }
static inline vi vi_xor(vi a, vi b) { return _mm512_xor_si512(a, b); }
static inline vi vi_max(vi a, vi b) { return _mm512_max_epi32(a, b); }
static inline vi vi_min(vi a, vi b) { return _mm512_min_epi32(a, b); }
static inline vi vi_left(vi x, int bits) { return _mm512_slli_epi32(x, (unsigned)bits); }
static inline vi vi_right(vi x, int bits) { return _mm512_srli_epi32(x, (unsigned)bits); }
static inline vf v_from_int(vi x) { return _mm512_cvtepi32_ps(x); }
static inline vi v_to_int(vf x) { return _mm512_cvttps_epi32(x); }
static inline int32_t vi_most(vi x) { return _mm512_reduce_max_epi32(x); }
static inline int32_t vi_least(vi x) { return _mm512_reduce_min_epi32(x); }

static inline __m128i load_bytes(const uint8_t *p) { return _mm_loadu_si128((const void *)p); }
static inline vi vi_load_bytes(const uint8_t *p) { return _mm512_cvtepu8_epi32(load_bytes(p)); }
static inline void vi_store_bytes(uint8_t *p, vi x) {
    _mm_storeu_si128((void *)p, _mm512_cvtepi32_epi8(x));
}

static inline __m256i load_halves(const uint16_t *p) { return _mm256_loadu_si256((const void *)p); }
static inline void store_halves(uint16_t *p, __m256i x) { _mm256_storeu_si256((void *)p, x); }

static inline vi vi_load_low(const uint16_t *p) { return _mm512_cvtepi16_epi32(load_halves(p)); }
static inline vi vi_load_high(const uint16_t *p) { return _mm512_slli_epi32(vi_load_low(p), 16); }
static inline void vi_store_low(uint16_t *p, vi x) { store_halves(p, _mm512_cvtepi32_epi16(x)); }
static inline void vi_store_high(uint16_t *p, vi x) { vi_store_low(p, _mm512_srli_epi32(x, 16)); }

static inline __m256i to_f16(vf x) { return _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
static inline vf v_load_f16(const uint16_t *p) { return _mm512_cvtph_ps(load_halves(p)); }
static inline void v_store_f16(uint16_t *p, vf x) { store_halves(p, to_f16(x)); }
static inline vf v_round_f16(vf x) { return _mm512_cvtph_ps(to_f16(x)); }

enum { VEC_PARTS = 1 };

static inline vi vi_join(vh high, vh low, unsigned part) {
    (void)part;
    return vi_or(vi_left(_mm512_cvtepu16_epi32(high), 16), _mm512_cvtepu16_epi32(low));
}

static inline vh vh_high(const vi *parts) { return _mm512_cvtepi32_epi16(vi_right(*parts, 16)); }
static inline vh vh_low(const vi *parts) { return _mm512_cvtepi32_epi16(*parts); }
static inline vh vh_positive(const vi *parts) {
    return _mm512_cvtepi32_epi16(vi_min(vi_max(*parts, vi_set(0)), vi_set(1)));
}
static inline void v_reorder(const vf *parts, vf *out) { *out = *parts; }

static inline vm vi_greater(vi a, vi b) { return _mm512_cmpgt_epi32_mask(a, b); }
static inline unsigned vm_bits(vm mask) { return mask; }
static inline vm vm_from_bits(unsigned bits) { return (vm)bits; }
static inline vf v_compress(vf x, unsigned bits) { return _mm512_maskz_compress_ps((vm)bits, x); }
static inline vf v_expand(vf x, unsigned bits) { return _mm512_maskz_expand_ps((vm)bits, x); }

static inline void v_stream(float *p, vf x) { _mm512_stream_ps(p, x); }
static inline void v_streamed(void) { _mm_sfence(); }
