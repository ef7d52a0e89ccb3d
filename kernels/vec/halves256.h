/* The words for 16-bit lanes that AVX2 and AVX-512F share: the latter has no wider ones. */
#pragma once

#include <immintrin.h>
#include <stdint.h>

typedef __m256i vh;

static inline vh vh_set(uint16_t x) { return _mm256_set1_epi16((short)x); }
static inline vh vh_load(const uint16_t *p) { return _mm256_loadu_si256((const void *)p); }
static inline void vh_store(uint16_t *p, vh x) { _mm256_storeu_si256((void *)p, x); }
static inline vh vh_add(vh a, vh b) { return _mm256_add_epi16(a, b); }
static inline vh vh_sub(vh a, vh b) { return _mm256_sub_epi16(a, b); }
static inline vh vh_excess(vh a, vh b) { return _mm256_subs_epu16(a, b); }
static inline vh vh_and(vh a, vh b) { return _mm256_and_si256(a, b); }
static inline vh vh_or(vh a, vh b) { return _mm256_or_si256(a, b); }
static inline vh vh_left(vh x, int bits) { return _mm256_slli_epi16(x, bits); }
static inline vh vh_right(vh x, int bits) { return _mm256_srli_epi16(x, bits); }
static inline vh vh_max(vh a, vh b) { return _mm256_max_epu16(a, b); }
static inline vh vh_where(vh test, vh x) { return _mm256_sign_epi16(x, test); }

static inline __m128i lower_half(vh x) { return _mm256_castsi256_si128(x); }
static inline __m128i upper_half(vh x) { return _mm256_extracti128_si256(x, 1); }

/* There is an instruction only for the least. */
static inline uint16_t vh_most(vh x) {
    const __m128i most = _mm_max_epu16(lower_half(x), upper_half(x));
    return (uint16_t)~_mm_cvtsi128_si32(_mm_minpos_epu16(_mm_xor_si128(most, _mm_set1_epi16(-1))));
}

static inline vh vh_load_bytes(const uint8_t *p) {
    return _mm256_cvtepu8_epi16(_mm_loadu_si128((const void *)p));
}
static inline vh vh_load_signed_bytes(const uint8_t *p) {
    return _mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)p));
}
static inline void vh_store_bytes(uint8_t *p, vh x) {
    _mm_storeu_si128((void *)p, _mm_packus_epi16(lower_half(x), upper_half(x)));
}
