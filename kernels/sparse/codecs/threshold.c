/* Keeps each element whose magnitude exceeds a threshold. */
#include "kernels/sparse/codecs/list.h"

static void keep_above(const struct sparse_encoding *encoding, const struct sparse_chunk *chunk,
                       struct sparse_mask *mask) {
    chunk_select_above(*chunk, encoding->threshold, mask);
}

const struct sparse_codec threshold_codec = {
    .name = "threshold",
    .settings = USES_THRESHOLD,
    .values = OWN_VALUES,
    .other_values = WIDE_VALUES,
    .select = keep_above,
    .on_gpu = GPU_KEEP_ABOVE,
};
