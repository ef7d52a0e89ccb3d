/* The arithmetic of small state, in integers, on the bits of floats.
 *
 * Both formats are a float with its low bits dropped. Adding uniform noise to those bits first
 * rounds it stochastically, and without bias. bf16 keeps the top 16 bits. An int8 code keeps three
 * bits of the fraction, and counts its exponent from the block's scale:
 *
 *     bits of the magnitude = (scale << 23) + (code << 20),   or zero for the code 0
 *
 * So every block has the same grid, of which its scale only picks a window, and a value does not
 * move when the scale does. A slot of squares spends all 8 bits on the window (32 octaves), and the
 * others 7 (16 octaves) and the top one on the sign. Below the window, a square rounds up to the
 * least code and any other value down to zero: either way an update can only shrink.
 *
 * A NaN that is stored must be the canonical one. It and infinity are on the grid. */
#pragma once

#include "kernels/state.h"
#include "kernels/vec/vec.h"

enum { CODE_SHIFT = 20, SCALE_SHIFT = 23, BF16_SHIFT = 16 };

VEC_INLINE vi magnitude_of(vf x) { return vi_and(v_bits(x), vi_set(0x7fffffff)); }

/* A slot's share of 32 bits of noise, for dropping `shift` bits. Slots of squares have the same, so
 * that rounding keeps their order. */
VEC_INLINE vi noise_for(bool squares, vi noise, int shift) {
    return squares ? vi_right(noise, 32 - shift) : vi_and(noise, vi_set((1U << shift) - 1));
}

/* The result is in the high half. */
VEC_INLINE vi round_to_bf16(bool squares, vf x, vi noise) {
    if (!squares)
        return vi_add(v_bits(x), noise);
    const vi magnitude = magnitude_of(x);
    return vi_max(vi_add(magnitude, noise), vi_where(magnitude, vi_set(1 << BF16_SHIFT)));
}

/* The least scale whose window holds the magnitude `most`, even if that is rounded up. */
VEC_INLINE uint32_t scale_for(bool squares, uint32_t most) {
    const uint32_t span = (squares ? 255U : 127U) << CODE_SHIFT;
    return most > span ? (most - span + (1U << SCALE_SHIFT) - 1) >> SCALE_SHIFT : 0;
}

VEC_INLINE vi encode(bool squares, vf x, vi noise, uint32_t scale) {
    const vi magnitude = magnitude_of(x);
    const vi above = vi_sub(vi_add(magnitude, noise), vi_set(scale << SCALE_SHIFT));
    if (squares)
        return vi_right(vi_max(above, vi_where(magnitude, vi_set(1 << CODE_SHIFT))), CODE_SHIFT);
    return vi_or(vi_right(vi_max(above, vi_set(0)), CODE_SHIFT),
                 vi_left(vi_right(v_bits(x), 31), 7));
}

/* Stores element `i` of a slot, with all 32 bits of its noise. bf16 has no `scale`. */
VEC_INLINE void store_rounded(enum state_format format, bool squares, void *slot, size_t i, vf x,
                              vi noise, uint32_t scale) {
    if (format == STATE_INT8)
        vi_store_bytes((uint8_t *)slot + i,
                       encode(squares, x, noise_for(squares, noise, CODE_SHIFT), scale));
    else
        vi_store_high((uint16_t *)slot + i,
                      round_to_bf16(squares, x, noise_for(squares, noise, BF16_SHIFT)));
}

VEC_INLINE vf decode(bool squares, const uint8_t *codes, uint32_t scale) {
    const vi base = vi_set(scale << SCALE_SHIFT);
    if (squares) {
        const vi above = vi_left(vi_load_bytes(codes), CODE_SHIFT);
        return v_from_bits(vi_add(above, vi_where(above, base)));
    }
    const vi spread = vi_left(vi_load_signed_bytes(codes), CODE_SHIFT);
    const vi above = vi_and(spread, vi_set(127 << CODE_SHIFT));
    return v_from_bits(
        vi_add(vi_and(spread, vi_set(1U << 31 | 127 << CODE_SHIFT)), vi_where(above, base)));
}
