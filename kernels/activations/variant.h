/* What variant.c yields each time that it is compiled. Private to kernels/activations/. */
#pragma once

#include "kernels/activations/codec.h"

/* Each works on one whole group, whose elements are at `values`. Encoding is false if refused. */
struct codec_variant {
    bool (*encode)(const struct coding *coding, uint64_t group, const void *values);
    void (*decode)(const struct coding *coding, uint64_t group, void *values);
};

extern const struct codec_variant codec_scalar, codec_neon, codec_avx2, codec_avx512;
