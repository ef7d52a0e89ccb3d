/* Writing a payload's parts. */
#include "kernels/sparse/indices.h"
#include "kernels/sparse/two_bit.h"

_Static_assert(sizeof(struct wire_header) == SPARSE_HEADER_SIZE, "the header has no padding");

void sparse_write_header(const struct sparse_header *header, uint8_t *out) {
    const struct wire_header wire = wire_header_of(header);
    memcpy(out, &wire, sizeof wire);
}

uint64_t sparse_dense_size(enum sparse_values values, uint64_t elements) {
    return dense_size(values, elements);
}

size_t sparse_chunk_size(struct sparse_format format, const struct sparse_mask *mask,
                         size_t count) {
    return record_size(format.values, record_of(format.packed, mask, count));
}

static void pack_two_bit(const float *x, size_t count, uint8_t *out, float *left) {
    uint32_t most = 0;
    for (size_t i = 0; i < count; i++)
        most = vi_max(most, magnitude_of(x[i]));
    struct level_bins bins = {0};
    for (size_t i = 0; i < count; i++) {
        const uint32_t share = share_of(x[i], v_from_bits(most));
        bins.count[bin_of(share)]++;
        bins.sum[bin_of(share)] += share;
    }
    const struct two_levels levels = best_levels(&bins, v_from_bits(most));
    const uint32_t both = v_bits(levels.small) >> 16 | v_bits(levels.large);
    memcpy(out, &both, sizeof both);
    uint8_t *codes = out + sizeof both;
    memset(codes, 0, (count + 3) / 4);
    for (size_t i = 0; i < count; i++) {
        const unsigned code = two_bit_code(x[i], levels);
        codes[i / 4] |= (uint8_t)(code << i % 4 * 2);
        if (left)
            left[i] = canonical(x[i] - two_bit_value(code, levels));
    }
}

size_t sparse_write_dense(enum isa isa, enum sparse_values values, const float *x, size_t count,
                          uint8_t *out, float *left) {
    const size_t size = values_size(values, (unsigned)count);
    if (!count)
        return 0;
    if (values == SPARSE_2BIT) {
        pack_two_bit(x, count, out, left);
    } else if (count % WORD == 0 && (uintptr_t)out % sizeof(float) == 0) {
        loops_for(isa)->pack(values, x, count, out, left);
    } else {
        struct floats spare, packed;
        loops_for(isa)->pack(values, padded(x, count, &spare), whole_words(count), packed.at,
                             left ? spare.at : NULL);
        memcpy(out, packed.at, size);
        if (left)
            memcpy(left, spare.at, count * sizeof *left);
    }
    return size;
}

static void write_listed(enum isa isa, enum sparse_values values, struct record record,
                         const float *x, const uint64_t *words, uint8_t *out, float *left) {
    struct positions positions;
    struct floats kept;
    loops_for(isa)->list(words, whole_words(record.count), &positions);
    write_index(record, NULL, &positions, out);
    for (size_t i = 0; i < record.kept; i++)
        kept.at[i] = x[positions.at[i]];
    sparse_write_dense(isa, values, kept.at, record.kept, out + index_size(record),
                       left ? kept.at : NULL);
    if (left && left != x)
        memcpy(left, x, record.count * sizeof *x);
    for (size_t i = 0; left && i < record.kept; i++)
        left[positions.at[i]] = kept.at[i];
}

static void write_masked(enum isa isa, enum sparse_values values, struct record record,
                         const float *x, const uint64_t *words, uint8_t *out, float *left) {
    struct floats spare, kept;
    const size_t count = whole_words(record.count);
    write_index(record, words, NULL, out);
    x = padded(x, record.count, &spare);
    loops_for(isa)->compress(x, words, count, &kept);
    sparse_write_dense(isa, values, kept.at, record.kept, out + index_size(record),
                       left ? kept.at : NULL);
    if (left)
        loops_for(isa)->expand(&kept, words, count, x, count == record.count ? left : spare.at);
    if (left && count != record.count)
        memcpy(left, spare.at, record.count * sizeof *left);
}

size_t sparse_write_chunk(enum isa isa, struct sparse_format format, const float *x,
                          const struct sparse_mask *mask, size_t count, uint8_t *out, float *left) {
    const struct record record = record_of(format.packed, mask, count);
    const uint16_t tag = (uint16_t)record_tag(record);
    memcpy(out, &tag, TAG_SIZE);
    if (record.form == INDEX_ALL)
        sparse_write_dense(isa, format.values, x, count, out + TAG_SIZE, left);
    else if (is_listed(record))
        write_listed(isa, format.values, record, x, mask->words, out + TAG_SIZE, left);
    else
        write_masked(isa, format.values, record, x, mask->words, out + TAG_SIZE, left);
    return record_size(format.values, record);
}
