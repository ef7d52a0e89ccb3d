/* The vocabulary of scalar.h for AVX2 with FMA and F16C. */
#pragma once

#include <immintrin.h>
#include <stdbool.h>
#include <stdint.h>

#include "kernels/vec/halves256.h"
#include "kernels/vec/quads.h"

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
static inline vf v_max(vf a, vf b) { return _mm256_max_ps(a, b); }
static inline vf v_min(vf a, vf b) { return _mm256_min_ps(a, b); }

static inline bool v_any_nan(vf a, vf b, vf c, vf d) {
    const vm either =
        _mm256_or_ps(_mm256_cmp_ps(a, b, _CMP_UNORD_Q), _mm256_cmp_ps(c, d, _CMP_UNORD_Q));
    return _mm256_movemask_ps(either);
}

static inline vi v_bits(vf x) { return _mm256_castps_si256(x); }
static inline vf v_from_bits(vi bits) { return _mm256_castsi256_ps(bits); }

static inline vi vi_set(uint32_t x) { return _mm256_set1_epi32((int)x); }
static inline vi vi_lanes(void) { return _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7); }
static inline vi vi_add(vi a, vi b) { return _mm256_add_epi32(a, b); }
static inline vi vi_sub(vi a, vi b) { return _mm256_sub_epi32(a, b); }
static inline vi vi_mul(vi a, vi b) { return _mm256_mullo_epi32(a, b); }
static inline vi vi_and(vi a, vi b) { return _mm256_and_si256(a, b); }
static inline vi vi_or(vi a, vi b) { return _mm256_or_si256(a, b); }
static inline vi vi_xor(vi a, vi b) { return _mm256_xor_si256(a, b); }
static inline vi vi_max(vi a, vi b) { return _mm256_max_epi32(a, b); }
static inline vi vi_min(vi a, vi b) { return _mm256_min_epi32(a, b); }
static inline vi vi_left(vi x, int bits) { return _mm256_slli_epi32(x, bits); }
static inline vi vi_right(vi x, int bits) { return _mm256_srli_epi32(x, bits); }
static inline vf v_from_int(vi x) { return _mm256_cvtepi32_ps(x); }
static inline vi v_to_int(vf x) { return _mm256_cvttps_epi32(x); }

static inline int32_t vi_most(vi x) {
    __m128i half = _mm_max_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1));
    half = _mm_max_epi32(half, _mm_shuffle_epi32(half, 0x4e));
    return _mm_cvtsi128_si32(_mm_max_epi32(half, _mm_shuffle_epi32(half, 0xb1)));
}

static inline int32_t vi_least(vi x) {
    __m128i half = _mm_min_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1));
    half = _mm_min_epi32(half, _mm_shuffle_epi32(half, 0x4e));
    return _mm_cvtsi128_si32(_mm_min_epi32(half, _mm_shuffle_epi32(half, 0xb1)));
}

static inline __m128i load_bytes(const uint8_t *p) { return _mm_loadl_epi64((const void *)p); }
static inline vi vi_load_bytes(const uint8_t *p) { return _mm256_cvtepu8_epi32(load_bytes(p)); }
static inline void vi_store_bytes(uint8_t *p, vi x) {
    const __m128i halves =
        _mm_packus_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1));
    _mm_storel_epi64((void *)p, _mm_packus_epi16(halves, halves));
}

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

/* Unpacking stays within 128 bits, so part 0 has lanes 0 to 3 and 8 to 11. */
enum { VEC_PARTS = 2 };

static inline vi vi_join(vh high, vh low, unsigned part) {
    return part ? _mm256_unpackhi_epi16(low, high) : _mm256_unpacklo_epi16(low, high);
}

/* The low halves, and then the high ones, of each 128 bits. */
static inline vi sort_halves(vi x) {
    const __m128i order = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    return _mm256_shuffle_epi8(x, _mm256_broadcastsi128_si256(order));
}

static inline vh vh_high(const vi *parts) {
    return _mm256_unpackhi_epi64(sort_halves(parts[0]), sort_halves(parts[1]));
}
static inline vh vh_low(const vi *parts) {
    return _mm256_unpacklo_epi64(sort_halves(parts[0]), sort_halves(parts[1]));
}
static inline vh vh_positive(const vi *parts) {
    return _mm256_min_epu16(_mm256_packus_epi32(parts[0], parts[1]), vh_set(1));
}

static inline void v_reorder(const vf *parts, vf *out) {
    const vf first = _mm256_insertf128_ps(parts[0], _mm256_castps256_ps128(parts[1]), 1);
    out[1] = _mm256_permute2f128_ps(parts[0], parts[1], 0x31);
    out[0] = first;
}

static inline vm vi_greater(vi a, vi b) { return v_from_bits(_mm256_cmpgt_epi32(a, b)); }
static inline unsigned vm_bits(vm mask) { return (unsigned)_mm256_movemask_ps(mask); }
static inline vm vm_from_bits(unsigned bits) {
    const vi own = _mm256_setr_epi32(1, 2, 4, 8, 16, 32, 64, 128);
    return v_from_bits(_mm256_cmpeq_epi32(vi_and(vi_set(bits), own), own));
}

static inline vf permuted(vf x, uint64_t sources) {
    return _mm256_permutevar8x32_ps(x, _mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)sources)));
}
static inline vf v_compress(vf x, unsigned bits) {
    const uint64_t upper = quad_compressed(bits >> 4) + 0x04040404U;
    return permuted(x, quad_compressed(bits & 15) | upper << 8 * __builtin_popcount(bits & 15));
}
static inline vf v_expand(vf x, unsigned bits) {
    const uint64_t upper =
        quad_expanded(bits >> 4) + 0x01010101U * (unsigned)__builtin_popcount(bits & 15);
    return permuted(x, quad_expanded(bits & 15) | upper << 32);
}

static inline void v_stream(float *p, vf x) { _mm256_stream_ps(p, x); }
static inline void v_streamed(void) { _mm_sfence(); }
