/* The vocabulary of scalar.h for AArch64. */
#pragma once

#include <arm_neon.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "kernels/vec/quads.h"

enum { VEC_WIDTH = 4 };
typedef float32x4_t vf;
typedef uint32x4_t vi;
typedef uint32x4_t vm;

static inline vf v_set(float x) { return vdupq_n_f32(x); }
static inline vf v_load(const float *p) { return vld1q_f32(p); }
static inline void v_store(float *p, vf x) { vst1q_f32(p, x); }
static inline vf v_fma(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }
static inline vf v_sqrt(vf x) { return vsqrtq_f32(x); }
static inline vm v_greater(vf a, vf b) { return vcgtq_f32(a, b); }
static inline vm v_equal(vf a, vf b) { return vceqq_f32(a, b); }
static inline vf v_select(vm mask, vf yes, vf no) { return vbslq_f32(mask, yes, no); }
static inline vf v_max(vf a, vf b) { return v_select(v_greater(a, b), a, b); }
static inline vf v_min(vf a, vf b) { return v_select(v_greater(b, a), a, b); }

static inline bool v_any_nan(vf a, vf b, vf c, vf d) {
    const float most = vmaxvq_f32(vmaxq_f32(vmaxq_f32(a, b), vmaxq_f32(c, d))); /* keeps a NaN */
    return __builtin_isnan(most);
}

static inline vi v_bits(vf x) { return vreinterpretq_u32_f32(x); }
static inline vf v_from_bits(vi bits) { return vreinterpretq_f32_u32(bits); }

static inline vi vi_set(uint32_t x) { return vdupq_n_u32(x); }
static inline vi vi_lanes(void) { return (vi){0, 1, 2, 3}; }
static inline vi vi_add(vi a, vi b) { return vaddq_u32(a, b); }
static inline vi vi_sub(vi a, vi b) { return vsubq_u32(a, b); }
static inline vi vi_mul(vi a, vi b) { return vmulq_u32(a, b); }
static inline vi vi_and(vi a, vi b) { return vandq_u32(a, b); }
static inline vi vi_or(vi a, vi b) { return vorrq_u32(a, b); }
static inline vi vi_xor(vi a, vi b) { return veorq_u32(a, b); }
static inline vi vi_left(vi x, int bits) { return x << bits; }
static inline vi vi_right(vi x, int bits) { return x >> bits; }

static inline int32x4_t as_signed(vi x) { return vreinterpretq_s32_u32(x); }
static inline vi as_unsigned(int32x4_t x) { return vreinterpretq_u32_s32(x); }
static inline vi vi_max(vi a, vi b) { return as_unsigned(vmaxq_s32(as_signed(a), as_signed(b))); }
static inline vi vi_min(vi a, vi b) { return as_unsigned(vminq_s32(as_signed(a), as_signed(b))); }
static inline int32_t vi_most(vi x) { return vmaxvq_s32(as_signed(x)); }
static inline int32_t vi_least(vi x) { return vminvq_s32(as_signed(x)); }
static inline vf v_from_int(vi x) { return vcvtq_f32_s32(as_signed(x)); }
static inline vi v_to_int(vf x) { return as_unsigned(vcvtq_s32_f32(x)); }

static inline uint8x8_t load_bytes(const uint8_t *p) {
    uint32_t bytes;
    memcpy(&bytes, p, sizeof bytes);
    return vreinterpret_u8_u32(vdup_n_u32(bytes));
}

static inline vi vi_load_bytes(const uint8_t *p) {
    return vmovl_u16(vget_low_u16(vmovl_u8(load_bytes(p))));
}

static inline void vi_store_bytes(uint8_t *p, vi x) {
    const uint16x4_t halves = vmovn_u32(x);
    const uint8x8_t narrow = vmovn_u16(vcombine_u16(halves, halves));
    const uint32_t bytes = vget_lane_u32(vreinterpret_u32_u8(narrow), 0);
    memcpy(p, &bytes, sizeof bytes);
}

static inline vi vi_load_high(const uint16_t *p) { return vshll_n_u16(vld1_u16(p), 16); }

static inline vi vi_load_low(const uint16_t *p) {
    return vreinterpretq_u32_s32(vmovl_s16(vreinterpret_s16_u16(vld1_u16(p))));
}

static inline void vi_store_high(uint16_t *p, vi x) { vst1_u16(p, vshrn_n_u32(x, 16)); }
static inline void vi_store_low(uint16_t *p, vi x) { vst1_u16(p, vmovn_u32(x)); }

static inline vf v_load_f16(const uint16_t *p) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p)));
}

static inline void v_store_f16(uint16_t *p, vf x) {
    vst1_u16(p, vreinterpret_u16_f16(vcvt_f16_f32(x)));
}

static inline vf v_round_f16(vf x) { return vcvt_f32_f16(vcvt_f16_f32(x)); }

enum { VEC_PARTS = 2 };
typedef uint16x8_t vh;

static inline vh vh_set(uint16_t x) { return vdupq_n_u16(x); }
static inline vh vh_load(const uint16_t *p) { return vld1q_u16(p); }
static inline void vh_store(uint16_t *p, vh x) { vst1q_u16(p, x); }
static inline vh vh_add(vh a, vh b) { return vaddq_u16(a, b); }
static inline vh vh_sub(vh a, vh b) { return vsubq_u16(a, b); }
static inline vh vh_excess(vh a, vh b) { return vqsubq_u16(a, b); }
static inline vh vh_and(vh a, vh b) { return vandq_u16(a, b); }
static inline vh vh_or(vh a, vh b) { return vorrq_u16(a, b); }
static inline vh vh_left(vh x, int bits) { return vshlq_u16(x, vdupq_n_s16((int16_t)bits)); }
static inline vh vh_right(vh x, int bits) { return vshlq_u16(x, vdupq_n_s16((int16_t)-bits)); }
static inline vh vh_max(vh a, vh b) { return vmaxq_u16(a, b); }
static inline vh vh_where(vh test, vh x) { return vandq_u16(vtstq_u16(test, test), x); }
static inline uint16_t vh_most(vh x) { return vmaxvq_u16(x); }
static inline vh vh_load_bytes(const uint8_t *p) { return vmovl_u8(vld1_u8(p)); }
static inline vh vh_load_signed_bytes(const uint8_t *p) {
    return vreinterpretq_u16_s16(vmovl_s8(vreinterpret_s8_u8(vld1_u8(p))));
}
static inline void vh_store_bytes(uint8_t *p, vh x) { vst1_u8(p, vmovn_u16(x)); }

static inline vi vi_join(vh high, vh low, unsigned part) {
    return vreinterpretq_u32_u16(part ? vzip2q_u16(low, high) : vzip1q_u16(low, high));
}
static inline vh vh_high(const vi *parts) {
    return vuzp2q_u16(vreinterpretq_u16_u32(parts[0]), vreinterpretq_u16_u32(parts[1]));
}
static inline vh vh_low(const vi *parts) {
    return vuzp1q_u16(vreinterpretq_u16_u32(parts[0]), vreinterpretq_u16_u32(parts[1]));
}
static inline vh vh_positive(const vi *parts) {
    return vminq_u16(vqmovun_high_s32(vqmovun_s32(as_signed(parts[0])), as_signed(parts[1])),
                     vh_set(1));
}

static inline void v_reorder(const vf *parts, vf *out) {
    out[0] = parts[0];
    out[1] = parts[1];
}

static inline vm vi_greater(vi a, vi b) { return vcgtq_s32(as_signed(a), as_signed(b)); }
static inline unsigned vm_bits(vm mask) { return vaddvq_u32(vandq_u32(mask, (vi){1, 2, 4, 8})); }
static inline vm vm_from_bits(unsigned bits) { return vtstq_u32(vi_set(bits), (vi){1, 2, 4, 8}); }

static inline vf permuted(vf x, uint32_t sources) {
    const vi lanes = vi_load_bytes((const uint8_t *)&sources);
    const vi bytes = vmlaq_n_u32(vi_set(0x03020100), lanes, 0x04040404);
    return vreinterpretq_f32_u8(vqtbl1q_u8(vreinterpretq_u8_f32(x), vreinterpretq_u8_u32(bytes)));
}
static inline vf v_compress(vf x, unsigned bits) { return permuted(x, quad_compressed(bits)); }
static inline vf v_expand(vf x, unsigned bits) { return permuted(x, quad_expanded(bits)); }

/* These cores notice by themselves when whole lines are written. */
static inline void v_stream(float *p, vf x) { v_store(p, x); }
static inline void v_streamed(void) {}
