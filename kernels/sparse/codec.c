#include <math.h>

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

static void widen(struct sparse_chunk chunk, const struct gradient *gradient, float *x) {
    const size_t body = chunk.count - chunk.count % WORD;
    loops_for(chunk.isa)->load(DTYPE_BF16, gradient->values, body, x);
    for (size_t i = body; i < chunk.count; i++) {
        const uint32_t bits = (uint32_t)((const uint16_t *)gradient->values)[i] << 16;
        memcpy(&x[i], &bits, sizeof bits);
    }
}

/* Points the chunk at its elements: the gradient's own if they will do, or else `x`. Returns false
 * if it has seen one that is not finite. In the first case only writing will see that. */
static bool read_chunk(const struct sparse_encoding *encoding, struct sparse_chunk *chunk, float *x,
                       struct peaks *peaks, float *flush) {
    const struct sparse_source source = sparse_source_at(&encoding->source, chunk->first);
    const struct gradient *gradient = &source.gradient;
    const bool as_it_is =
        encoding->codec->exact || (!gradient->accumulated && gradient->unscale == 1 &&
                                   source.scale == 1 && !source.residual && !encoding->left);
    about_to_read(chunk->ahead, chunk->count);
    chunk->x = as_it_is && gradient->dtype == DTYPE_F32 ? gradient->values : x;
    if (chunk->x != x)
        return true;
    if (!encoding->codec->exact)
        return isfinite(chunk_read(chunk, &source, x, peaks, flush));
    widen(*chunk, gradient, x);
    return true;
}

enum pass { MEASURE, SPARSE, DENSE };

/* What is left of a chunk replaces it. A residual that is overwritten is itself the room for both.
 * Another goes from `spare` to memory while the next chunk is read, so reads and writes overlap. */
static struct sparse_tally run(enum pass pass, enum isa isa, const struct sparse_encoding *encoding,
                               struct sparse_format format, uint64_t begin, uint64_t end,
                               uint8_t *out) {
    format.values = carried_as(encoding, format.values);
    const struct sparse_source start = sparse_source_at(&encoding->source, begin * CHUNK_ELEMENTS);
    struct ahead ahead = ahead_of(&start);
    struct sparse_chunk chunk = {.isa = isa, .ahead = &ahead};
    struct sparse_tally tally = {0};
    struct sparse_mask mask;
    struct floats spare;
    struct peaks peaks;
    const bool leaves = encoding->left && pass != MEASURE;
    const bool in_place = leaves && encoding->left == encoding->source.residual;
    /* Packing int8 takes long enough to hide the stores, so it makes them itself. */
    chunk.may_stream = leaves && !in_place && pass == DENSE && format.values == SPARSE_INT8;
    const bool flushes = leaves && !in_place && !chunk.may_stream;
    float *flush = NULL;
    for (uint64_t index = begin; index < end && !tally.non_finite; index++) {
        chunk.first = index * CHUNK_ELEMENTS;
        chunk.count = chunk_length(encoding->elements, index);
        float *x = in_place ? encoding->left + chunk.first : spare.at;
        float *left = flushes ? x : leaves ? encoding->left + chunk.first : NULL;
        struct written written = {0, read_chunk(encoding, &chunk, x, &peaks, flush)};
        mask.kept = (uint32_t)chunk.count;
        if (written.finite && pass != DENSE)
            encoding->codec->select(encoding, &chunk, &mask);
        if (written.finite && pass == MEASURE)
            written.size = sparse_chunk_size(format, &mask, chunk.count);
        else if (written.finite && pass == SPARSE)
            written = chunk_write(chunk, format, &mask, out + tally.size, left);
        else if (written.finite && pass == DENSE)
            written = chunk_write_dense(chunk, format.values, out + tally.size, left);
        tally.size += written.size;
        tally.kept += mask.kept;
        tally.non_finite = !written.finite && !encoding->codec->exact;
        flush = flushes ? encoding->left + chunk.first : NULL;
    }
    if (flush && !tally.non_finite)
        memcpy(flush, spare.at, chunk.count * sizeof *flush);
    loops_for(isa)->flushed();
    return tally;
}

struct sparse_tally sparse_scan_chunks(enum isa isa, const struct sparse_encoding *encoding,
                                       uint64_t begin, uint64_t end) {
    /* Less than half of the greatest float's last place cannot make a finite residual overflow. So
     * only a chunk with more needs its residual read. */
    const float harmless = 0x1p102F;
    struct sparse_source alone = encoding->source;
    alone.residual = NULL;
    const struct sparse_source start = sparse_source_at(&alone, begin * CHUNK_ELEMENTS);
    struct ahead ahead = ahead_of(&start);
    struct floats x;
    struct peaks peaks;
    bool finite = true;
    for (uint64_t index = begin; index < end && finite; index++) {
        struct sparse_chunk chunk = {isa, index * CHUNK_ELEMENTS,
                                     chunk_length(encoding->elements, index), .ahead = &ahead};
        const struct sparse_source gradient = sparse_source_at(&alone, chunk.first);
        const struct sparse_source both = sparse_source_at(&encoding->source, chunk.first);
        about_to_read(&ahead, chunk.count);
        finite = chunk_read(&chunk, &gradient, x.at, &peaks, NULL) < harmless ||
                 sparse_correct(isa, &both, chunk.count, x.at);
    }
    return (struct sparse_tally){.non_finite = !finite};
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
