#include "tests/c/kernels/encodings.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/sparse/format.h"
#include "tests/c/kernels/formats.h"
#include "tests/c/kernels/random.h"

/* Zeroes stretches whose lengths and gaps change from chunk to chunk. */
static void thin_out(uint64_t *random, enum dtype dtype, void *values, size_t count) {
    for (size_t first = 0; first < count; first += CHUNK_ELEMENTS) {
        const uint32_t gap = 1U << random_below(random, 9), run = 1U << random_below(random, 3) * 4;
        for (size_t i = first; i < first + CHUNK_ELEMENTS; i += 1 + random_below(random, run))
            for (uint32_t n = random_below(random, gap); n; n--, i++)
                if (i < count && i < first + CHUNK_ELEMENTS)
                    element_set(dtype, values, i, 0);
    }
}

static void *random_array(uint64_t *random, enum mix mix, enum dtype dtype, size_t count,
                          bool finite) {
    void *values = malloc(count * dtype_size(dtype));
    random_fill(random, mix, dtype, values, count);
    for (size_t i = 0; finite && i < count; i++)
        if (!isfinite(element_get(dtype, values, i)))
            element_set(dtype, values, i, 1);
    return values;
}

static void choose_settings(uint64_t *random, struct sparse_encoding *encoding) {
    const struct sparse_codec *codec = encoding->codec;
    const enum sparse_values values = random_below(random, SPARSE_VALUES);
    encoding->format.packed = random_below(random, 6);
    encoding->format.values = codec->other_values >> values & 1 ? values
                              : codec->values == OWN_VALUES
                                  ? (enum sparse_values)encoding->source.gradient.dtype
                                  : codec->values;
    if (codec->settings & USES_THRESHOLD)
        encoding->threshold = (float)random_below(random, 7) / 4;
    if (codec->settings & USES_K)
        encoding->k = 1 + random_below(random, 1U << (4 + random_below(random, 9)));
    if (codec->settings & USES_BLOCKS) {
        const uint64_t columns = random_below(random, 2) ? 1 + random_below(random, 200) : 0;
        encoding->blocks.columns = columns <= encoding->elements ? columns : 0;
        if (encoding->blocks.columns)
            encoding->elements -= encoding->elements % columns;
        encoding->blocks.elements = encoding->elements;
        encoding->blocks.size = 1 + random_below(random, 1U << random_below(random, 7));
        encoding->flags = malloc((sparse_block_count(&encoding->blocks) + 7) / 8);
    }
}

struct encoding_case encoding_case_new(uint64_t seed, size_t most) {
    size_t codecs = 1;
    while (sparse_codecs[codecs])
        codecs++;
    uint64_t random = seed;
    struct encoding_case made = {.encoding.codec = sparse_codecs[seed % codecs]};
    struct sparse_encoding *encoding = &made.encoding;
    const enum dtype dtype = seed / codecs % DTYPE_COUNT;
    encoding->source = (struct sparse_source){{.dtype = dtype, .unscale = 1}, .scale = 1};
    encoding->elements = 1 + random_below(&random, random_below(&random, 5) ? most : 70);
    if (encoding->elements > 64 && random_below(&random, 3) == 0)
        encoding->elements -= encoding->elements % 64;
    choose_settings(&random, encoding);

    const size_t count = encoding->elements;
    const enum mix mix = random_below(&random, 2) ? MIX_ORDINARY : random_below(&random, MIX_COUNT);
    void *gradient = random_array(&random, mix, dtype, count, !encoding->codec->exact);
    thin_out(&random, dtype, gradient, count);
    encoding->source.gradient.values = gradient;
    const unsigned feedback = encoding->codec->exact ? 0 : random_below(&random, 4);
    float *residual = NULL;
    if (feedback > 1)
        residual =
            random_array(&random, mix == MIX_TINY ? mix : MIX_ORDINARY, DTYPE_F32, count, true);
    encoding->source.residual = residual;
    encoding->left = feedback == 1 || feedback == 2 ? calloc(count, sizeof(float)) : residual;
    made.payload = calloc(1, sparse_bound(encoding));
    (void)snprintf(made.label, sizeof made.label,
                   "payload seed=%llu %s dtype=%d values=%d count=%zu", (unsigned long long)seed,
                   encoding->codec->name, dtype, encoding->format.values, count);
    return made;
}

void encoding_case_free(struct encoding_case made) {
    if (made.encoding.left != made.encoding.source.residual)
        free(made.encoding.left);
    free((void *)made.encoding.source.residual);
    free((void *)made.encoding.source.gradient.values);
    free((void *)made.encoding.flags);
    free(made.payload);
}

size_t encoding_case_run(enum isa isa, const struct encoding_case *made) {
    const struct sparse_encoding *encoding = &made->encoding;
    const uint64_t chunks = chunks_in(encoding->elements);
    if (encoding->flags)
        sparse_mark_blocks(isa, &encoding->source, &encoding->blocks, encoding->threshold, 0,
                           sparse_block_count(&encoding->blocks), (uint8_t *)encoding->flags);
    struct sparse_header header = sparse_dense_header(encoding);
    const uint64_t size =
        encoding->codec->select
            ? SPARSE_HEADER_SIZE + sparse_measure_chunks(isa, encoding, 0, chunks).size
            : header.size;
    uint8_t *body = made->payload + SPARSE_HEADER_SIZE;
    if (size < header.size) {
        header = (struct sparse_header){encoding->format, false, encoding->elements, size};
        sparse_encode_chunks(isa, encoding, 0, chunks, body);
    } else {
        sparse_encode_dense(isa, encoding, header.format.values, 0, chunks, body);
    }
    sparse_write_header(&header, made->payload);
    return header.size;
}

/* Most changes fall near the start, on the header and the first index. */
size_t payload_mutate(uint64_t *random, uint8_t *payload, size_t size) {
    if (random_below(random, 8) == 0) {
        const uint64_t shorter =
            size - 1 - random_below(random, random_below(random, 2) ? size : 3);
        if (shorter >= SPARSE_HEADER_SIZE) /* or the header alone would give it away */
            memcpy(payload + offsetof(struct wire_header, size), &shorter, sizeof shorter);
        return shorter;
    }
    for (uint32_t changes = 1 + random_below(random, 2); changes; changes--) {
        const size_t reach = (size_t)4 << random_below(random, 10);
        const size_t start = random_below(random, 6) ? SPARSE_HEADER_SIZE : 0;
        const size_t at = (start + random_below(random, reach)) % size;
        const unsigned how = random_below(random, 3);
        payload[at] = how == 0   ? payload[at] ^ 1U << random_below(random, 8)
                      : how == 1 ? (unsigned)(payload[at] << 1 | payload[at] >> 7)
                                 : random_below(random, 256);
    }
    return size;
}
