/* Keeps whole runs or tiles whose L2 norm exceeds a threshold. Blocks cross chunks, so a pass
 * before this one has marked them. */
#include "kernels/sparse/codecs/list.h"

static void keep_blocks(const struct sparse_encoding *encoding, const struct sparse_chunk *chunk,
                        struct sparse_mask *mask) {
    sparse_select_blocks(&encoding->blocks, encoding->flags, chunk->first, chunk->count, mask);
}

const struct sparse_codec block_codec = {
    .name = "block",
    .settings = USES_THRESHOLD | USES_BLOCKS,
    .values = OWN_VALUES,
    .other_values = WIDE_VALUES,
    .select = keep_blocks,
    .on_gpu = GPU_KEEP_BLOCKS,
};
