/* The arithmetic of small state, in integers, on the bits of floats.
 *
 * Both formats are a float with its low bits dropped. Adding uniform noise to those bits first
 * rounds it stochastically, and without bias. bf16 keeps the top 16 bits. An int8 code keeps three
 * bits of the fraction, and counts its exponent from the block's scale:
 *
 *     the magnitude's bits as bf16 = (scale << 7) + (code << 4),   or zero for the code 0
 *
 * So every block has the same grid, of which its scale only picks a window, and a value does not
 * move when the scale does. A slot of squares spends all 8 bits on the window (32 octaves), and the
 * others 7 (16 octaves) and the top one on the sign. Below the window, a square rounds up to the
 * least code and any other value down to zero: either way an update can only shrink.
 *
 * A NaN that is stored must be the canonical one. It and infinity are on the grid. */
#pragma once

#include "kernels/noise.h"
#include "kernels/state.h"

enum { CODE_SHIFT = 4, SCALE_SHIFT = 7 };

#define FOR_EACH_PART VEC_UNROLL(2) for (unsigned p = 0; p < VEC_PARTS; p++)

/* The low bits of a float that the format drops. */
VEC_INLINE int dropped_bits(enum state_format format) {
    return format == STATE_INT8 ? 16 + CODE_SHIFT : 16;
}

/* An element's noise is the exclusive or of these two: its block's, which is drawn anew for each
 * update, and a constant for its place in the block. So it is uniform, and independent from update
 * to update. All slots get the same, so that rounding keeps the order of two squares. */
VEC_INLINE vi noise_of_block(enum state_format format, uint64_t key, uint64_t element) {
    return vi_set((uint32_t)noise_mix(key, element / STATE_BLOCK) >> (32 - dropped_bits(format)));
}

VEC_INLINE vi noise_of_place(enum state_format format, uint32_t place) {
    return vi_right(noise_at(0, place), 32 - dropped_bits(format));
}

/* Values on their way into a slot. */
struct rounded {
    vh bits;     /* the top half, with the noise added */
    vh positive; /* 1 where the value was, however small */
};

VEC_INLINE struct rounded round_with(const vf *values, const vi *noise) {
    vi exact[VEC_PARTS];
    vi noisy[VEC_PARTS];
    FOR_EACH_PART {
        exact[p] = v_bits(values[p]);
        noisy[p] = vi_add(exact[p], noise[p]);
    }
    const struct rounded out = {vh_high(noisy), vh_positive(exact)};
    return out;
}

VEC_INLINE vh magnitude_of(struct rounded x) { return vh_and(x.bits, vh_set(0x7fff)); }

/* The least scale whose window holds the magnitude `most`. */
VEC_INLINE uint8_t scale_for(bool squares, uint16_t most) {
    const unsigned octaves = squares ? 32 : 16;
    const unsigned reach = (most >> SCALE_SHIFT) + 1U;
    return (uint8_t)(reach > octaves ? reach - octaves : 0);
}

VEC_INLINE vh base_of(uint8_t scale) { return vh_set((uint16_t)(scale << SCALE_SHIFT)); }

VEC_INLINE vh to_bf16(bool squares, struct rounded x) {
    return squares ? vh_max(x.bits, x.positive) : x.bits;
}

VEC_INLINE vh to_code(bool squares, struct rounded x, vh base) {
    const vh code = vh_right(vh_excess(magnitude_of(x), base), CODE_SHIFT);
    return squares ? vh_max(code, x.positive)
                   : vh_or(code, vh_and(vh_right(x.bits, 8), vh_set(0x80)));
}

/* Gives bf16. */
VEC_INLINE vh load_codes(bool squares, const uint8_t *codes, vh base) {
    if (squares) {
        const vh above = vh_left(vh_load_bytes(codes), CODE_SHIFT);
        return vh_add(above, vh_where(above, base));
    }
    const vh spread = vh_left(vh_load_signed_bytes(codes), CODE_SHIFT);
    const vh above = vh_and(spread, vh_set(127 << CODE_SHIFT));
    return vh_add(vh_and(spread, vh_set(0x8000 | 127 << CODE_SHIFT)), vh_where(above, base));
}

VEC_INLINE void widen(vh bf16, vf *out) {
    FOR_EACH_PART out[p] = v_from_bits(vi_join(bf16, vh_set(0), p));
}

/* From element `i` of a slot on. Only STATE_INT8 reads `base`. */
VEC_INLINE void load_slot(enum state_format format, bool squares, const void *slot, size_t i,
                          vh base, vf *out) {
    widen(format == STATE_INT8 ? load_codes(squares, (const uint8_t *)slot + i, base)
                               : vh_load((const uint16_t *)slot + i),
          out);
}

VEC_INLINE void store_slot(enum state_format format, bool squares, void *slot, size_t i, vh base,
                           struct rounded x) {
    if (format == STATE_INT8)
        vh_store_bytes((uint8_t *)slot + i, to_code(squares, x, base));
    else
        vh_store((uint16_t *)slot + i, to_bf16(squares, x));
}
