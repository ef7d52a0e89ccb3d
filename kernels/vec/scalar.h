/* The vector vocabulary at width 1, which defines what every other target must compute.
 *
 * `vf` holds floats and has the operators + - * /, each rounded once. `vi` holds 32-bit integers
 * and `vm` a truth value per lane. Comparisons are false for NaN. Include kernels/vec/vec.h. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* cuda.h borrows these words. */
#ifndef VEC_WORD
#define VEC_WORD static inline
#endif

enum { VEC_WIDTH = 1 };
typedef float vf;
typedef uint32_t vi;
typedef bool vm;

VEC_WORD vf v_set(float x) { return x; }
VEC_WORD vf v_load(const float *p) { return *p; }
VEC_WORD void v_store(float *p, vf x) { *p = x; }
VEC_WORD vf v_fma(vf a, vf b, vf c) { return fmaf(a, b, c); }
VEC_WORD vf v_sqrt(vf x) { return sqrtf(x); }
VEC_WORD vm v_greater(vf a, vf b) { return a > b; }
VEC_WORD vm v_equal(vf a, vf b) { return a == b; }
VEC_WORD vf v_select(vm mask, vf yes, vf no) { return mask ? yes : no; }
/* Both give `b` if either is NaN, or both are zeros. */
VEC_WORD vf v_max(vf a, vf b) { return a > b ? a : b; }
VEC_WORD vf v_min(vf a, vf b) { return a < b ? a : b; }

VEC_WORD bool v_any_nan(vf a, vf b, vf c, vf d) {
    return isnan(a) || isnan(b) || isnan(c) || isnan(d);
}

VEC_WORD vi v_bits(vf x) {
    vi bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

VEC_WORD vf v_from_bits(vi bits) {
    vf x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

VEC_WORD vi vi_set(uint32_t x) { return x; }
VEC_WORD vi vi_lanes(void) { return 0; } /* each lane's number */
VEC_WORD vi vi_add(vi a, vi b) { return a + b; }
VEC_WORD vi vi_sub(vi a, vi b) { return a - b; }
VEC_WORD vi vi_mul(vi a, vi b) { return a * b; }
VEC_WORD vi vi_and(vi a, vi b) { return a & b; }
VEC_WORD vi vi_or(vi a, vi b) { return a | b; }
VEC_WORD vi vi_xor(vi a, vi b) { return a ^ b; }
/* Shifts by 0 to 31 bits, which bring in zeros. */
VEC_WORD vi vi_left(vi x, int bits) { return x << bits; }
VEC_WORD vi vi_right(vi x, int bits) { return x >> bits; }

/* These read lanes as signed numbers. vi_most() and vi_least() go across the lanes. */
VEC_WORD vi vi_max(vi a, vi b) { return (int32_t)a > (int32_t)b ? a : b; }
VEC_WORD vi vi_min(vi a, vi b) { return (int32_t)a < (int32_t)b ? a : b; }
VEC_WORD int32_t vi_most(vi x) { return (int32_t)x; }
VEC_WORD int32_t vi_least(vi x) { return (int32_t)x; }
VEC_WORD vf v_from_int(vi x) { return (float)(int32_t)x; }
VEC_WORD vi v_to_int(vf x) { return (vi)(int32_t)x; } /* towards zero; it must be in range */

/* A lane that is stored as a byte must be below 256. */
VEC_WORD vi vi_load_bytes(const uint8_t *p) { return *p; }
VEC_WORD void vi_store_bytes(uint8_t *p, vi x) { *p = (uint8_t)x; }

/* 16-bit values, to and from the high or the (sign-extended) low half of each lane. */
VEC_WORD vi vi_load_high(const uint16_t *p) { return (vi)*p << 16; }
VEC_WORD vi vi_load_low(const uint16_t *p) { return (vi)(int32_t)(int16_t)*p; }
VEC_WORD void vi_store_high(uint16_t *p, vi x) { *p = (uint16_t)(x >> 16); }
VEC_WORD void vi_store_low(uint16_t *p, vi x) { *p = (uint16_t)x; }

#ifndef VEC_HARDWARE_F16
VEC_WORD vf v_load_f16(const uint16_t *p) {
    const vi sign = (vi)(*p & 0x8000U) << 16;
    const vi rest = *p & 0x7fffU;
    if (rest >= 0x7c00U)
        return v_from_bits(sign | 0x7f800000U | rest << 13);
    if (rest < 0x0400U)
        return v_from_bits(sign | v_bits((float)rest * 0x1p-24F));
    return v_from_bits(sign | ((rest << 13) + (112U << 23)));
}

/* Rounds to nearest, ties to even. */
VEC_WORD void v_store_f16(uint16_t *p, vf x) {
    const vi rest = v_bits(x) & 0x7fffffffU;
    vi half;
    if (rest > 0x7f800000U)
        half = 0x7e00U;
    else if (rest >= v_bits(65520.0F))
        half = 0x7c00U;
    else if (rest < v_bits(0x1p-14F)) /* floats near 0.5 are spaced like fp16's subnormals */
        half = v_bits(v_from_bits(rest) + 0.5F) - v_bits(0.5F);
    else
        half = (rest - (112U << 23) + 0xfffU + (rest >> 13 & 1)) >> 13;
    *p = (uint16_t)(half | (v_bits(x) >> 16 & 0x8000U));
}
#endif

/* The nearest fp16 value. */
VEC_WORD vf v_round_f16(vf x) {
    uint16_t half;
    v_store_f16(&half, x);
    return v_load_f16(&half);
}

/* `vh` holds unsigned 16-bit integers, and has the lanes of VEC_PARTS other vectors. Which of its
 * lanes go to which part is up to the target; v_reorder() goes between that order and memory's,
 * either way. */
enum { VEC_PARTS = 1 };
typedef uint16_t vh;

VEC_WORD vh vh_set(uint16_t x) { return x; }
VEC_WORD vh vh_load(const uint16_t *p) { return *p; }
VEC_WORD void vh_store(uint16_t *p, vh x) { *p = x; }
VEC_WORD vh vh_add(vh a, vh b) { return (vh)(a + b); }
VEC_WORD vh vh_sub(vh a, vh b) { return (vh)(a - b); }
VEC_WORD vh vh_excess(vh a, vh b) { return a > b ? (vh)(a - b) : 0; }
VEC_WORD vh vh_and(vh a, vh b) { return a & b; }
VEC_WORD vh vh_or(vh a, vh b) { return a | b; }
VEC_WORD vh vh_left(vh x, int bits) { return (vh)(x << bits); }
VEC_WORD vh vh_right(vh x, int bits) { return (vh)(x >> bits); }
VEC_WORD vh vh_max(vh a, vh b) { return a > b ? a : b; }
/* `test` must be below 2^15. */
VEC_WORD vh vh_where(vh test, vh x) { return test ? x : 0; }
VEC_WORD uint16_t vh_most(vh x) { return x; }
VEC_WORD vh vh_load_bytes(const uint8_t *p) { return *p; }
VEC_WORD vh vh_load_signed_bytes(const uint8_t *p) { return (vh)(int16_t)(int8_t)*p; }
VEC_WORD void vh_store_bytes(uint8_t *p, vh x) { *p = (uint8_t)x; }

/* Between 32-bit lanes and their halves. */
VEC_WORD vi vi_join(vh high, vh low, unsigned part) {
    (void)part;
    return (vi)high << 16 | low;
}
VEC_WORD vh vh_high(const vi *parts) { return (vh)(*parts >> 16); }
VEC_WORD vh vh_low(const vi *parts) { return (vh)*parts; }
VEC_WORD vh vh_positive(const vi *parts) { return (int32_t)*parts > 0; } /* 1 or 0 */
VEC_WORD void v_reorder(const vf *parts, vf *out) { *out = *parts; }

/* Lane i of a `vm` is bit i of its number. vm_from_bits() ignores the bits past the lanes. */
VEC_WORD vm vi_greater(vi a, vi b) { return (int32_t)a > (int32_t)b; } /* signed */
VEC_WORD unsigned vm_bits(vm mask) { return mask; }
VEC_WORD vm vm_from_bits(unsigned bits) { return bits & 1; }

/* v_compress() moves the lanes that `bits` names to the front, in order, and v_expand() moves them
 * back. The other lanes are unspecified. `bits` must be below 2^VEC_WIDTH. */
VEC_WORD vf v_compress(vf x, unsigned bits) {
    (void)bits;
    return x;
}
VEC_WORD vf v_expand(vf x, unsigned bits) { return v_compress(x, bits); }

/* A store that may pass by the caches, to an address that is a multiple of the vector's size.
 * Other threads see it only after v_streamed(). */
VEC_WORD void v_stream(float *p, vf x) { *p = x; }
VEC_WORD void v_streamed(void) {}
