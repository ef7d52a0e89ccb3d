/* Checking and decoding payloads. Whatever steers an address is copied out before it is checked, so
 * bytes that change meanwhile can make wrong values but no wrong access. */
#include "kernels/sparse/indices.h"
#include "kernels/sparse/two_bit.h"

const char *payload_fault_text(enum payload_fault fault) {
    static const char *const texts[] = {
        [FAULT_TRUNCATED] = "the payload is truncated",
        [FAULT_TRAILING] = "the payload has bytes after its end",
        [FAULT_FORM] = "a chunk of the payload has an unknown form of index",
        [FAULT_COUNT] = "a chunk of the payload has a count that disagrees with its index",
        [FAULT_RANGE] = "the payload has an index out of range",
        [FAULT_ORDER] = "the payload has indices that repeat or are out of order",
    };
    return texts[fault];
}

static const char *check_size(uint64_t size, uint64_t expected) {
    return payload_fault_text(size < expected   ? FAULT_TRUNCATED
                              : size > expected ? FAULT_TRAILING
                                                : FAULT_NONE);
}

const char *sparse_read_header(const uint8_t *payload, size_t size, struct sparse_header *out) {
    struct wire_header wire;
    if (size < sizeof wire)
        return payload_fault_text(FAULT_TRUNCATED);
    for (size_t i = 0; i < sizeof wire; i++)
        ((uint8_t *)&wire)[i] = ((const volatile uint8_t *)payload)[i];
    if (wire.magic != PAYLOAD_MAGIC)
        return "these bytes are not a gradd payload";
    if (wire.version != PAYLOAD_VERSION)
        return "the payload has a version that this gradd cannot read";
    if (wire.values >= SPARSE_VALUES || wire.flags & ~(PAYLOAD_DENSE | PAYLOAD_PACKED) || wire.zero)
        return "the payload has an unknown type of values, or unknown flags";
    if (wire.elements > SPARSE_MOST_ELEMENTS)
        return "the payload claims more than 2^40 elements";
    if (size != wire.size)
        return check_size(size, wire.size);
    *out = (struct sparse_header){{wire.values, wire.flags & PAYLOAD_PACKED},
                                  wire.flags & PAYLOAD_DENSE,
                                  wire.elements,
                                  wire.size};
    if (out->dense || !wire.elements)
        return check_size(size, sizeof wire + dense_size(wire.values, wire.elements));
    /* So that nobody makes room for a tensor that these few bytes cannot be. */
    const bool possible = chunks_in(wire.elements) * TAG_SIZE <= size - sizeof wire;
    return possible ? NULL : payload_fault_text(FAULT_TRUNCATED);
}

/* A chunk's record, found and within the payload. A dense payload's are INDEX_ALL without a tag. */
struct found {
    struct record record;
    const uint8_t *index, *values;
};

static enum payload_fault next_record(const struct sparse_header *header, const uint8_t *payload,
                                      struct sparse_cursor *cursor, struct found *out) {
    const unsigned count = chunk_length(header->elements, cursor->chunk);
    out->record = (struct record){INDEX_ALL, count, count, 0};
    out->index = payload + cursor->offset;
    if (!header->dense) {
        const enum payload_fault fault = read_record(
            header->format.values, out->index, header->size - cursor->offset, count, &out->record);
        if (fault)
            return fault;
        out->index += TAG_SIZE;
    }
    out->values = out->index + index_size(out->record);
    cursor->offset =
        (uint64_t)(out->values - payload) + values_size(header->format.values, out->record.kept);
    cursor->kept += out->record.kept;
    const bool last = ++cursor->chunk == chunks_in(header->elements);
    return last && cursor->offset != header->size ? FAULT_TRAILING : FAULT_NONE;
}

const char *sparse_skip_chunks(const struct sparse_header *header, const uint8_t *payload,
                               struct sparse_cursor *cursor, uint64_t end) {
    enum payload_fault fault = FAULT_NONE;
    struct found found;
    while (!fault && cursor->chunk < end)
        fault = next_record(header, payload, cursor, &found);
    return payload_fault_text(fault);
}

const char *sparse_check_chunks(const struct sparse_header *header, const uint8_t *payload,
                                struct sparse_cursor *cursor, uint64_t end) {
    enum payload_fault fault = FAULT_NONE;
    struct found found;
    uint64_t words[CHUNK_WORDS];
    struct positions positions;
    while (!fault && cursor->chunk < end) {
        fault = next_record(header, payload, cursor, &found);
        if (!fault)
            fault = read_index(found.record, found.index, words, &positions);
    }
    return payload_fault_text(fault);
}

const char *sparse_check(const uint8_t *payload, size_t size, struct sparse_header *out) {
    struct sparse_cursor cursor = SPARSE_START;
    const char *problem = sparse_read_header(payload, size, out);
    return problem ? problem : sparse_check_chunks(out, payload, &cursor, chunks_in(out->elements));
}

static void unpack_two_bit(const uint8_t *in, size_t count, float *x) {
    const struct two_levels levels = {v_from_bits(read_u16(in) << 16),
                                      v_from_bits(read_u16(in + 2) << 16)};
    float table[4];
    for (unsigned code = 0; code < 4; code++)
        table[code] = two_bit_value(code, levels);
    for (size_t i = 0; i < count; i++)
        x[i] = table[in[4 + i / 4] >> i % 4 * 2 & 3];
}

/* Reads exactly the values' bytes. */
static void unpack(const struct sparse_variant *loops, enum sparse_values values, const uint8_t *in,
                   size_t count, struct floats *x) {
    if (!count)
        return;
    if (values == SPARSE_2BIT) {
        unpack_two_bit(in, count, x->at);
        return;
    }
    struct floats copy;
    if (count % WORD || (uintptr_t)in % sizeof(float)) {
        const size_t size = values_size(values, (unsigned)count);
        memcpy(copy.at, in, size);
        memset((char *)copy.at + size, 0, values_size(values, (unsigned)whole_words(count)) - size);
        in = (const uint8_t *)copy.at;
    }
    if (values == SPARSE_INT8)
        loops->unpack_int8(in, whole_words(count), x->at);
    else
        loops->load((enum dtype)values, in, whole_words(count), x->at);
}

/* Where chunks are decoded to. */
struct target {
    const struct sparse_variant *loops;
    enum sparse_values values;
    enum dtype dtype;
    bool add;
};

/* Stores or adds a chunk. With `words`, it adds only under that mask. */
static void deliver(struct target to, const float *x, const uint64_t *words, size_t count,
                    void *out) {
    const size_t body = count - count % WORD;
    if (to.add)
        to.loops->add(x, words, body, out);
    else
        to.loops->store(to.dtype, x, body, out);
    for (size_t i = body; i < count; i++) {
        if (!to.add)
            store_as(to.dtype, out, i, x[i]);
        else if (!words || words[i / WORD] >> i % WORD & 1)
            ((float *)out)[i] = canonical(((float *)out)[i] + x[i]);
    }
}

static void scatter(struct target to, struct record record, const struct positions *positions,
                    const float *kept, void *out) {
    if (to.add) {
        float *sum = out;
        for (size_t i = 0; i < record.kept; i++)
            sum[positions->at[i]] = canonical(sum[positions->at[i]] + kept[i]);
        return;
    }
    memset(out, 0, record.count * dtype_size(to.dtype));
    for (size_t i = 0; i < record.kept; i++)
        store_as(to.dtype, out, positions->at[i], kept[i]);
}

static enum payload_fault decode_record(struct target to, struct found found, void *out) {
    const struct record record = found.record;
    uint64_t words[CHUNK_WORDS];
    struct positions positions;
    struct floats kept, x;
    const enum payload_fault fault = read_index(record, found.index, words, &positions);
    if (fault)
        return fault;
    unpack(to.loops, to.values, found.values, record.kept, &kept);
    if (record.form == INDEX_ALL) {
        deliver(to, kept.at, NULL, record.count, out);
    } else if (is_listed(record)) {
        scatter(to, record, &positions, kept.at, out);
    } else {
        to.loops->expand(&kept, words, whole_words(record.count), NULL, x.at);
        deliver(to, x.at, words, record.count, out);
    }
    return FAULT_NONE;
}

const char *sparse_decode_chunks(enum isa isa, const struct sparse_header *header,
                                 const uint8_t *payload, struct sparse_cursor *cursor, uint64_t end,
                                 enum dtype dtype, bool add, void *out) {
    if (add && dtype != DTYPE_F32)
        return "a payload can be added only to float32";
    struct target to = {loops_for(isa), header->format.values, dtype, add};
    /* As bf16, any 16 bits come through a float unchanged. */
    if (to.values == SPARSE_F16 && dtype == DTYPE_F16)
        to = (struct target){to.loops, SPARSE_BF16, DTYPE_BF16, false};
    enum payload_fault fault = FAULT_NONE;
    struct found found;
    while (!fault && cursor->chunk < end) {
        void *chunk = (char *)out + cursor->chunk * CHUNK_ELEMENTS * dtype_size(dtype);
        fault = next_record(header, payload, cursor, &found);
        if (!fault)
            fault = decode_record(to, found, chunk);
    }
    return payload_fault_text(fault);
}

const char *sparse_decode(enum isa isa, const uint8_t *payload, size_t size, uint64_t elements,
                          enum dtype dtype, bool add, void *out) {
    struct sparse_header header;
    const char *problem = sparse_check(payload, size, &header);
    if (problem)
        return problem;
    if (header.elements != elements)
        return "the payload has another number of elements than its tensor";
    struct sparse_cursor cursor = SPARSE_START;
    return sparse_decode_chunks(isa, &header, payload, &cursor, chunks_in(elements), dtype, add,
                                out);
}
