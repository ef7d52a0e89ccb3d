/* Leaves out +0 and changes nothing else. */
#include "kernels/sparse/codecs/list.h"

static void keep_nonzero(const struct sparse_encoding *encoding, const struct sparse_chunk *chunk,
                         struct sparse_mask *mask) {
    (void)encoding;
    chunk_select_nonzero(*chunk, mask);
}

const struct sparse_codec lossless_codec = {
    .name = "lossless",
    .values = OWN_VALUES,
    .exact = true,
    .select = keep_nonzero,
    .on_gpu = GPU_KEEP_NONZERO,
};
