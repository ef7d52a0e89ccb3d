/* Chooses a variant, and gives it a short last group as a whole one. */
#include "kernels/activations/codec.h"

#include <string.h>

#include "kernels/activations/variant.h"

static const struct codec_variant *const variants[ISA_COUNT] = {
    [ISA_SCALAR] = &codec_scalar,
#if defined(__x86_64__)
    [ISA_AVX2] = &codec_avx2,
    [ISA_AVX512] = &codec_avx512,
#elif defined(__aarch64__)
    [ISA_NEON] = &codec_neon,
#endif
};

union whole_group {
    float wide[CODEC_GROUP];
    uint16_t narrow[CODEC_GROUP];
    char bytes[sizeof(float) * CODEC_GROUP];
};

void codec_encode(enum isa isa, const struct coding *coding, uint64_t begin, uint64_t end) {
    const size_t size = dtype_size(coding->dtype);
    union whole_group padded;
    for (uint64_t group = begin; group < end; group++) {
        const char *values = (const char *)coding->values + group * CODEC_GROUP * size;
        const uint64_t left = coding->count - group * CODEC_GROUP;
        if (left < CODEC_GROUP) {
            for (size_t i = 0; i < CODEC_GROUP; i++)
                memcpy(padded.bytes + i * size, values + (i < left ? i : left - 1) * size, size);
            values = padded.bytes;
        }
        if (!variants[isa]->encode(coding, group, values)) {
            __atomic_store_n(coding->refused, 1, __ATOMIC_RELAXED);
            return;
        }
    }
}

void codec_decode(enum isa isa, const struct coding *coding, uint64_t begin, uint64_t end) {
    const size_t size = dtype_size(coding->dtype);
    union whole_group padded;
    for (uint64_t group = begin; group < end; group++) {
        char *values = (char *)coding->values + group * CODEC_GROUP * size;
        const uint64_t left = coding->count - group * CODEC_GROUP;
        variants[isa]->decode(coding, group, left < CODEC_GROUP ? padded.bytes : values);
        if (left < CODEC_GROUP)
            memcpy(values, padded.bytes, left * size);
    }
}
