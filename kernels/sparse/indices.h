/* A record's index, in each of its forms. Private to kernels/sparse/. */
#pragma once

#include "kernels/sparse/format.h"
#include "kernels/sparse/variant.h"

/* Few elements are moved one by one, by their positions, and many by vectors, under a mask. */
static inline bool is_listed(struct record record) {
    return record.form == INDEX_LIST || record.form == INDEX_PACKED;
}

/* Both use `positions` if the record is listed and `words` if not, and touch exactly index_size()
 * bytes. What is read without a fault has `kept` elements, all in the chunk. */
void write_index(struct record record, const uint64_t *words, const struct positions *positions,
                 uint8_t *out, struct ahead *ahead);
enum payload_fault read_index(struct record record, const uint8_t *in, uint64_t *words,
                              struct positions *positions);
