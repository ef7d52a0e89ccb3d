#include "daemon/runner/exchange/wire.h"

#include <math.h>
#include <string.h>
#include <xxhash.h>

#include "common/util.h"

struct wire_header {
    uint64_t checksum; /* of all that follows it */
    uint64_t size;
};

_Static_assert(sizeof(struct wire_header) == WIRE_HEADER_SIZE, "");

static uint64_t checksum_of(const struct wire *wire) {
    return XXH3_64bits(wire->start + sizeof(uint64_t), wire->size - sizeof(uint64_t));
}

void wire_add_exact(struct wire *wire, enum dtype dtype, const void *values, uint64_t count) {
    wire->at += sparse_encode_lossless(wire->isa, dtype, values, count, wire->start + wire->at);
}

static bool is_smaller_sparse(enum isa isa, const struct sparse_encoding *encoding,
                              uint64_t dense_size) {
    if (!encoding->codec->select)
        return false;
    if (encoding->codec->settings & USES_K)
        return sparse_bound(encoding) < dense_size;
    const uint64_t chunks = divide_up(encoding->elements, CHUNK_ELEMENTS);
    return SPARSE_HEADER_SIZE + sparse_measure_chunks(isa, encoding, 0, chunks).size < dense_size;
}

struct sparse_encoding wire_encoding(const struct lossy_coding *coding, const float *values,
                                     uint64_t count) {
    return (struct sparse_encoding){
        .codec = coding->codec,
        .source = {{values, NULL, DTYPE_F32, 1}, 1, NULL},
        .elements = count,
        .format = {coding->values, true},
        .threshold = coding->threshold,
        .k = coding->k,
        .blocks = {count, 0, coding->block_size},
    };
}

/* A payload of no elements stands for values that are not finite. */
void wire_add_lossy(struct wire *wire, const struct lossy_coding *coding, const float *values,
                    uint64_t count, float *left) {
    struct sparse_encoding encoding = wire_encoding(coding, values, count);
    encoding.left = left;
    const bool in_blocks = coding->codec->settings & USES_BLOCKS;
    const uint64_t blocks = in_blocks ? sparse_block_count(&encoding.blocks) : 0;
    AUTO_FREE uint8_t *flags = in_blocks ? malloc(blocks / 8 + 1) : NULL;
    if ((encoding.flags = flags))
        sparse_mark_blocks(wire->isa, &encoding.source, &encoding.blocks, coding->threshold, 0,
                           blocks, flags);

    struct sparse_header header = sparse_dense_header(&encoding);
    header.dense = (in_blocks && !flags) || !is_smaller_sparse(wire->isa, &encoding, header.size);
    uint8_t *out = wire->start + wire->at;
    const uint64_t chunks = divide_up(count, CHUNK_ELEMENTS);
    if (!header.dense)
        header.format = encoding.format;
    const struct sparse_tally tally =
        header.dense
            ? sparse_encode_dense(wire->isa, &encoding, header.format.values, 0, chunks,
                                  out + SPARSE_HEADER_SIZE)
            : sparse_encode_chunks(wire->isa, &encoding, 0, chunks, out + SPARSE_HEADER_SIZE);
    header.size = SPARSE_HEADER_SIZE + tally.size;
    if (tally.non_finite)
        header = (struct sparse_header){header.format, true, 0, SPARSE_HEADER_SIZE};
    sparse_write_header(&header, out);
    wire->at += header.size;
}

void wire_seal(struct wire *wire) {
    struct wire_header *header = (struct wire_header *)wire->start;
    header->size = wire->size = wire->at;
    header->checksum = checksum_of(wire);
    wire->at = sizeof *header;
}

const char *wire_open(struct wire *wire, uint64_t room) {
    const struct wire_header *header = (const struct wire_header *)wire->start;
    wire->size = header->size;
    if (wire->size < sizeof *header || wire->size > room)
        return "its size is wrong";
    return header->checksum == checksum_of(wire) ? NULL : "its checksum is wrong";
}

const char *wire_take(struct wire *wire, enum dtype dtype, void *values, uint64_t count) {
    const uint8_t *payload = wire->start + wire->at;
    uint64_t size = UINT64_MAX;
    if (wire->size - wire->at >= SPARSE_HEADER_SIZE)
        memcpy(&size, payload + SPARSE_HEADER_SIZE - sizeof size, sizeof size);
    if (size > wire->size - wire->at)
        return "it ends too soon";
    wire->at += size;
    if (size != SPARSE_HEADER_SIZE || dtype != DTYPE_F32)
        return sparse_decode(wire->isa, payload, size, count, dtype, false, values);
    for (uint64_t i = 0; i < count; i++)
        ((float *)values)[i] = NAN;
    return NULL;
}
