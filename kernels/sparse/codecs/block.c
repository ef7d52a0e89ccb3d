/* Keeps whole runs or tiles whose L2 norm exceeds a threshold. Blocks cross chunks, so a pass
 * before this one has marked them. */
#include "kernels/sparse/codecs/list.h"

static void keep_blocks(enum isa isa, const struct sparse_encoding *encoding, uint64_t first,
                        const float *x, size_t count, struct sparse_mask *mask) {
    (void)isa, (void)x;
    sparse_select_blocks(&encoding->blocks, encoding->flags, first, count, mask);
}

const struct sparse_codec block_codec = {
    .name = "block",
    .settings = USES_THRESHOLD | USES_BLOCKS,
    .values = OWN_VALUES,
    .other_values = WIDE_VALUES,
    .select = keep_blocks,
    .on_gpu = GPU_KEEP_BLOCKS,
};
