/* Keeps each element whose magnitude exceeds a threshold. */
#include "kernels/sparse/codecs/list.h"

static void keep_above(enum isa isa, const struct sparse_encoding *encoding, uint64_t first,
                       const float *x, size_t count, struct sparse_mask *mask) {
    (void)first;
    sparse_select_above(isa, x, count, encoding->threshold, mask);
}

const struct sparse_codec threshold_codec = {
    .name = "threshold",
    .settings = USES_THRESHOLD,
    .values = OWN_VALUES,
    .other_values = WIDE_VALUES,
    .select = keep_above,
    .on_gpu = GPU_KEEP_ABOVE,
};
