#include "kernels/state.h"

#include "kernels/codes.h"
#include "kernels/elements.h"

const char *state_format_name(enum state_format format) {
    static const char *const names[STATE_FORMATS] = {"fp32", "bf16", "int8"};
    return names[format];
}

static size_t block_count(size_t left) { return left < STATE_BLOCK ? left : STATE_BLOCK; }

/* On the bits alone, because a caller's process may treat tiny floats as zero. */
VEC_INLINE float storable(bool squares, float x) {
    const bool wrong = magnitude_of(x) > 0x7f800000U || (squares && v_bits(x) > 0x80000000U);
    return v_from_bits(wrong ? 0x7fc00000U : v_bits(x));
}

VEC_INLINE uint8_t encode_block(bool squares, const float *values, size_t count, uint8_t *codes) {
    uint32_t most = 0;
    for (size_t i = 0; i < count; i++)
        most = vi_max(most, magnitude_of(storable(squares, values[i])));
    const uint32_t scale = scale_for(squares, most);
    const uint32_t half = 1U << (CODE_SHIFT - 1);
    for (size_t i = 0; i < count; i++)
        codes[i] = (uint8_t)encode(squares, storable(squares, values[i]), half, scale);
    return (uint8_t)scale;
}

void state_encode(bool squares, const float *values, size_t count, uint8_t *codes,
                  uint8_t *scales) {
    for (size_t i = 0; i < count; i += STATE_BLOCK)
        scales[i / STATE_BLOCK] =
            encode_block(squares, values + i, block_count(count - i), codes + i);
}

void state_decode(bool squares, const uint8_t *codes, const uint8_t *scales, size_t count,
                  float *values) {
    for (size_t block = 0; block < count; block += STATE_BLOCK) {
        const uint32_t scale = scales[block / STATE_BLOCK];
        const size_t end = block + block_count(count - block);
        for (size_t i = block; i < end; i++)
            values[i] = decode(squares, codes + i, scale);
    }
}

struct state_pattern state_pattern_of(enum state_format format, bool squares, float value) {
    if (format == STATE_FP32)
        return (struct state_pattern){v_bits(value), 0};
    if (format == STATE_BF16) {
        const uint32_t half = round_to_bf16(squares, value, 1U << (BF16_SHIFT - 1)) >> BF16_SHIFT;
        return (struct state_pattern){half * 0x00010001U, 0};
    }
    uint8_t code;
    uint8_t scale;
    state_encode(squares, &value, 1, &code, &scale);
    return (struct state_pattern){code * 0x01010101U, scale * 0x01010101U};
}
