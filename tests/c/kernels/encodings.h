/* Seeded encodings that between them use every codec, type of values and form of index, and damage
 * for their payloads. They have the same bits on every architecture. */
#pragma once

#include "kernels/sparse/codec.h"

/* Each buffer has its exact size, so that a sanitizer sees a byte too many. */
struct encoding_case {
    struct sparse_encoding encoding;
    uint8_t *payload; /* sparse_bound() bytes, zeroed */
    char label[100];
};

/* What a lossy codec gets is finite. The tensor has at most `most` elements. */
struct encoding_case encoding_case_new(uint64_t seed, size_t most);
void encoding_case_free(struct encoding_case made);

/* Encodes it with the kernels alone. Returns the payload's size. */
size_t encoding_case_run(enum isa isa, const struct encoding_case *made);

/* Damages a payload, and returns its new size, which is no larger. */
size_t payload_mutate(uint64_t *random, uint8_t *payload, size_t size);
