#include "kernels/sparse/codecs/list.h"
#include "kernels/sparse/format.h"
#include "kernels/sparse/variant.h"

#define ADDRESS(name) &name##_codec,
const struct sparse_codec *const sparse_codecs[] = {FOR_EACH_CODEC(ADDRESS) NULL};

const struct sparse_codec *sparse_codec_named(const char *name) {
    const struct sparse_codec *const *codec = sparse_codecs;
    while (*codec && strcmp((*codec)->name, name) != 0)
        codec++;
    return *codec;
}

struct sparse_header sparse_dense_header(const struct sparse_encoding *encoding) {
    const enum sparse_values own = (enum sparse_values)encoding->source.gradient.dtype;
    struct sparse_header header = {encoding->format, true, encoding->elements, SPARSE_HEADER_SIZE};
    if (dense_size(own, header.elements) < dense_size(header.format.values, header.elements))
        header.format.values = own;
    header.size += dense_size(header.format.values, header.elements);
    return header;
}

/* At its largest, with no two elements side by side. */
static uint64_t top_k_size(const struct sparse_encoding *encoding, unsigned count) {
    const unsigned kept = top_k_of(encoding, count);
    const struct record record = smallest_record(encoding->format.packed, count, kept, kept);
    return count ? record_size(encoding->format.values, record) : 0;
}

uint64_t sparse_bound(const struct sparse_encoding *encoding) {
    const uint64_t dense = sparse_dense_header(encoding).size;
    if (!(encoding->codec->settings & USES_K))
        return dense;
    const uint64_t sparse =
        SPARSE_HEADER_SIZE +
        encoding->elements / CHUNK_ELEMENTS * top_k_size(encoding, CHUNK_ELEMENTS) +
        top_k_size(encoding, encoding->elements % CHUNK_ELEMENTS);
    return sparse < dense ? sparse : dense;
}

/* An exact codec reads and writes fp16 as if it were bf16, whose bits a float carries unchanged. */
static enum sparse_values carried_as(const struct sparse_encoding *encoding,
                                     enum sparse_values values) {
    return encoding->codec->exact && values == SPARSE_F16 ? SPARSE_BF16 : values;
}

static void widen(enum isa isa, const struct gradient *gradient, size_t count, float *x) {
    const size_t body = gradient->dtype == DTYPE_F32 ? count : count - count % WORD;
    if (gradient->dtype == DTYPE_F32)
        memcpy(x, gradient->values, count * sizeof *x);
    else
        loops_for(isa)->load(DTYPE_BF16, gradient->values, body, x);
    for (size_t i = body; i < count; i++) {
        const uint32_t bits = (uint32_t)((const uint16_t *)gradient->values)[i] << 16;
        memcpy(&x[i], &bits, sizeof bits);
    }
}

enum pass { SCAN, MEASURE, SPARSE, DENSE };

static struct sparse_tally run(enum pass pass, enum isa isa, const struct sparse_encoding *encoding,
                               struct sparse_format format, uint64_t begin, uint64_t end,
                               uint8_t *out) {
    format.values = carried_as(encoding, format.values);
    struct sparse_tally tally = {0};
    struct floats x;
    struct sparse_mask mask;
    for (uint64_t chunk = begin; chunk < end; chunk++) {
        const uint64_t first = chunk * CHUNK_ELEMENTS;
        const size_t count = chunk_length(encoding->elements, chunk);
        const struct sparse_source source = sparse_source_at(&encoding->source, first);
        float *left = encoding->left ? encoding->left + first : NULL;
        if (encoding->codec->exact)
            widen(isa, &source.gradient, count, x.at);
        else if (!sparse_correct(isa, &source, count, x.at))
            return (struct sparse_tally){.non_finite = true};

        if (pass == DENSE) {
            tally.size +=
                sparse_write_dense(isa, format.values, x.at, count, out + tally.size, left);
            tally.kept += count;
        } else if (pass != SCAN) {
            encoding->codec->select(isa, encoding, first, x.at, count, &mask);
            tally.size += pass == MEASURE ? sparse_chunk_size(format, &mask, count)
                                          : sparse_write_chunk(isa, format, x.at, &mask, count,
                                                               out + tally.size, left);
            tally.kept += mask.kept;
        }
    }
    return tally;
}

struct sparse_tally sparse_scan_chunks(enum isa isa, const struct sparse_encoding *encoding,
                                       uint64_t begin, uint64_t end) {
    return run(SCAN, isa, encoding, encoding->format, begin, end, NULL);
}

struct sparse_tally sparse_measure_chunks(enum isa isa, const struct sparse_encoding *encoding,
                                          uint64_t begin, uint64_t end) {
    return run(MEASURE, isa, encoding, encoding->format, begin, end, NULL);
}

struct sparse_tally sparse_encode_chunks(enum isa isa, const struct sparse_encoding *encoding,
                                         uint64_t begin, uint64_t end, uint8_t *out) {
    return run(SPARSE, isa, encoding, encoding->format, begin, end, out);
}

struct sparse_tally sparse_encode_dense(enum isa isa, const struct sparse_encoding *encoding,
                                        enum sparse_values values, uint64_t begin, uint64_t end,
                                        uint8_t *out) {
    return run(DENSE, isa, encoding, (struct sparse_format){.values = values}, begin, end, out);
}

uint64_t sparse_lossless_bound(enum dtype dtype, uint64_t elements) {
    return SPARSE_HEADER_SIZE + elements * dtype_size(dtype);
}

/* Each record is checked against the room before it is copied there, so even values that another
 * thread changes meanwhile cannot overrun `out`. */
uint64_t sparse_encode_lossless(enum isa isa, enum dtype dtype, const void *values,
                                uint64_t elements, uint8_t *out) {
    const struct sparse_encoding encoding = {
        .codec = &lossless_codec,
        .source = {.gradient = {.values = values, .dtype = dtype}},
        .elements = elements,
        .format = {(enum sparse_values)dtype, true},
    };
    const struct sparse_header dense = sparse_dense_header(&encoding);
    struct sparse_header header = {encoding.format, false, elements, SPARSE_HEADER_SIZE};
    uint8_t record[SPARSE_MOST_RECORD];
    for (uint64_t chunk = 0; chunk < chunks_in(elements) && header.size < dense.size; chunk++) {
        const bool roomy = dense.size - header.size >= sizeof record;
        uint8_t *at = out + header.size;
        const size_t size =
            sparse_encode_chunks(isa, &encoding, chunk, chunk + 1, roomy ? at : record).size;
        header.size += size;
        if (!roomy && header.size < dense.size)
            memcpy(at, record, size);
    }
    if (header.size >= dense.size) {
        header = dense;
        sparse_encode_dense(isa, &encoding, dense.format.values, 0, chunks_in(elements),
                            out + SPARSE_HEADER_SIZE);
    }
    sparse_write_header(&header, out);
    return header.size;
}
