#include "kernels/sparse/indices.h"

/* Either half of a packed index has at most two bits per element, and is read by whole words. */
enum { PACKED_WORDS = 2 * CHUNK_WORDS + 1 };

static uint8_t *write_run(unsigned start, unsigned end, uint8_t *out) {
    const uint32_t run = start | (end - start - 1) << RUN_START_BITS;
    memcpy(out, &run, RUN_SIZE);
    return out + RUN_SIZE;
}

static void write_runs(struct record record, const uint64_t *words, uint8_t *out) {
    const uint16_t runs = (uint16_t)record.runs;
    memcpy(out, &runs, sizeof runs);
    out += sizeof runs;
    bool inside = false;
    unsigned start = 0;
    for (unsigned w = 0; w < CHUNK_WORDS; w++) {
        for (uint64_t edges = edges_of(words, w); edges; edges &= edges - 1, inside = !inside) {
            const unsigned at = w * WORD + (unsigned)__builtin_ctzll(edges);
            if (inside)
                out = write_run(start, at, out);
            start = at;
        }
    }
    if (inside)
        write_run(start, CHUNK_ELEMENTS, out);
}

static void write_packed(struct record record, const struct positions *positions, uint8_t *out,
                         struct ahead *shared) {
    struct ahead ahead = *shared;
    const unsigned bits = packed_low_bits(record);
    const size_t low_size = packed_low_size(record), high_size = packed_high_size(record);
    uint64_t low[PACKED_WORDS], high[PACKED_WORDS];
    /* Each word is built in a register and stored as it grows, so no step waits for memory. */
    uint64_t lows = 0, highs = 0;
    unsigned last = 0;
    memset(high, 0, high_size);
    for (unsigned i = 0, bit = 0; i < record.kept; i++, bit += bits) {
        fetch_some(&ahead, 1);
        const unsigned at = positions->at[i], mark = (at >> bits) + i;
        highs = (highs & -(uint64_t)(mark / WORD == last)) | UINT64_C(1) << mark % WORD;
        last = mark / WORD;
        high[last] = highs;

        const uint64_t part = at & ((1U << bits) - 1);
        lows |= part << bit % WORD;
        low[bit / WORD] = lows;
        if (bit % WORD + bits >= WORD)
            low[bit / WORD + 1] = lows = part >> (WORD - bit % WORD);
    }
    *shared = ahead;
    memcpy(out, low, low_size);
    memcpy(out + low_size, high, high_size);
}

void write_index(struct record record, const uint64_t *words, const struct positions *positions,
                 uint8_t *out, struct ahead *ahead) {
    if (record.form == INDEX_LIST)
        memcpy(out, positions->at, index_size(record));
    else if (record.form == INDEX_BITMAP)
        memcpy(out, words, index_size(record));
    else if (record.form == INDEX_RUNS)
        write_runs(record, words, out);
    else if (record.form == INDEX_PACKED)
        write_packed(record, positions, out, ahead);
}

static enum payload_fault check_list(struct record record, const struct positions *positions) {
    bool outside = false, unordered = false;
    for (unsigned i = 0; i < record.kept; i++)
        outside |= positions->at[i] >= record.count;
    for (unsigned i = 1; i < record.kept; i++)
        unordered |= positions->at[i] <= positions->at[i - 1];
    return outside ? FAULT_RANGE : unordered ? FAULT_ORDER : FAULT_NONE;
}

/* Copies `size` bytes into whole words. Returns their number of set bits. */
static unsigned read_bits(const uint8_t *in, size_t size, uint64_t *words) {
    words[size ? (size - 1) / 8 : 0] = 0;
    memcpy(words, in, size);
    unsigned ones = 0;
    for (size_t w = 0; w * 8 < size; w++)
        ones += ones_in(words[w]);
    return ones;
}

static enum payload_fault read_bitmap(struct record record, const uint8_t *in, uint64_t *words) {
    if (read_bits(in, index_size(record), words) != record.kept)
        return FAULT_COUNT;
    const bool outside = record.count % WORD && words[record.count / WORD] >> record.count % WORD;
    return outside ? FAULT_RANGE : FAULT_NONE;
}

static enum payload_fault read_runs(struct record record, const uint8_t *in, uint64_t *words) {
    memset(words, 0, CHUNK_ELEMENTS / 8);
    unsigned end = 0, kept = 0;
    for (size_t r = 0; r < record.runs; r++) {
        const volatile uint8_t *bytes = in + 2 + r * RUN_SIZE;
        const unsigned run = read_u16(bytes) | (unsigned)bytes[2] << 16;
        const unsigned start = run % (1U << RUN_START_BITS), length = (run >> RUN_START_BITS) + 1;
        if (start + length > record.count)
            return FAULT_RANGE;
        if (start < end)
            return FAULT_ORDER;
        end = start + length;
        kept += length;
        set_bits(words, start, end);
    }
    return kept == record.kept ? FAULT_NONE : FAULT_COUNT;
}

static enum payload_fault read_packed(struct record record, const uint8_t *in,
                                      struct positions *positions) {
    const unsigned bits = packed_low_bits(record);
    const size_t low_size = packed_low_size(record), high_size = packed_high_size(record);
    uint8_t low[PACKED_WORDS * 8];
    uint64_t high[PACKED_WORDS];
    memcpy(low, in, low_size);
    memset(low + low_size, 0, sizeof(uint32_t));
    if (read_bits(in + low_size, high_size, high) != record.kept)
        return FAULT_COUNT;
    /* The last byte's spare bits take a position at most 8 * 4096 further, so none wraps. */
    for (unsigned w = 0, i = 0; i < record.kept; w++) {
        for (uint64_t word = high[w]; word; word &= word - 1, i++) {
            uint32_t window;
            memcpy(&window, low + i * bits / 8, sizeof window);
            const unsigned upper = w * WORD + (unsigned)__builtin_ctzll(word) - i;
            positions->at[i] =
                (uint16_t)(upper << bits | (window >> i * bits % 8 & ((1U << bits) - 1)));
        }
    }
    return check_list(record, positions);
}

enum payload_fault read_index(struct record record, const uint8_t *in, uint64_t *words,
                              struct positions *positions) {
    switch (record.form) {
    case INDEX_LIST:
        memcpy(positions->at, in, index_size(record));
        return check_list(record, positions);
    case INDEX_BITMAP:
        return read_bitmap(record, in, words);
    case INDEX_RUNS:
        return read_runs(record, in, words);
    case INDEX_PACKED:
        return read_packed(record, in, positions);
    default:
        return FAULT_NONE;
    }
}
