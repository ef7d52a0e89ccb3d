/* Leaves out +0 and changes nothing else. */
#include "kernels/sparse/codecs/list.h"

static void keep_nonzero(enum isa isa, const struct sparse_encoding *encoding, uint64_t first,
                         const float *x, size_t count, struct sparse_mask *mask) {
    (void)encoding, (void)first;
    sparse_select_nonzero(isa, x, count, mask);
}

const struct sparse_codec lossless_codec = {
    .name = "lossless",
    .values = OWN_VALUES,
    .exact = true,
    .select = keep_nonzero,
    .on_gpu = GPU_KEEP_NONZERO,
};
