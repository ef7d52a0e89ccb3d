#include "kernels/state.h"

#include "kernels/codes.h"

const char *state_format_name(enum state_format format) {
    static const char *const names[STATE_FORMATS] = {"fp32", "bf16", "int8"};
    return names[format];
}

static size_t block_count(size_t left) { return left < STATE_BLOCK ? left : STATE_BLOCK; }

/* It looks at bits alone, because a caller's process may treat tiny floats as zero. */
static struct rounded nearest(enum state_format format, bool squares, float x) {
    const uint32_t bits = v_bits(x);
    const bool wrong = (bits & 0x7fffffffU) > 0x7f800000U || (squares && bits > 0x80000000U);
    const float value = v_from_bits(wrong ? 0x7fc00000U : bits);
    const uint32_t half = 1U << (dropped_bits(format) - 1);
    return round_with(&value, &half);
}

static uint8_t encode_block(bool squares, const float *values, size_t count, uint8_t *codes) {
    struct rounded rounded[STATE_BLOCK];
    uint16_t most = 0;
    for (size_t i = 0; i < count; i++) {
        rounded[i] = nearest(STATE_INT8, squares, values[i]);
        most = vh_max(most, magnitude_of(rounded[i]));
    }
    const uint8_t scale = scale_for(squares, most);
    for (size_t i = 0; i < count; i++)
        store_slot(STATE_INT8, squares, codes, i, base_of(scale), rounded[i]);
    return scale;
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
        const vh base = base_of(scales[block / STATE_BLOCK]);
        const size_t end = block + block_count(count - block);
        for (size_t i = block; i < end; i++)
            load_slot(STATE_INT8, squares, codes, i, base, values + i);
    }
}

struct state_pattern state_pattern_of(enum state_format format, bool squares, float value) {
    if (format == STATE_FP32)
        return (struct state_pattern){v_bits(value), 0};
    if (format == STATE_BF16)
        return (struct state_pattern){
            to_bf16(squares, nearest(format, squares, value)) * 0x00010001U, 0};
    uint8_t code;
    const uint8_t scale = encode_block(squares, &value, 1, &code);
    return (struct state_pattern){code * 0x01010101U, scale * 0x01010101U};
}
