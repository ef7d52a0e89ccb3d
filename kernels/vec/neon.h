/* The vocabulary of scalar.h for AArch64. */
#pragma once

#include <arm_neon.h>
#include <stdbool.h>
#include <stdint.h>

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

static inline bool v_any_nan(vf a, vf b, vf c, vf d) {
    const float most = vmaxvq_f32(vmaxq_f32(vmaxq_f32(a, b), vmaxq_f32(c, d))); /* keeps a NaN */
    return __builtin_isnan(most);
}

static inline vi v_bits(vf x) { return vreinterpretq_u32_f32(x); }
static inline vf v_from_bits(vi bits) { return vreinterpretq_f32_u32(bits); }

static inline vi vi_set(uint32_t x) { return vdupq_n_u32(x); }
static inline vi vi_add(vi a, vi b) { return vaddq_u32(a, b); }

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
