/* Keeps the k greatest magnitudes of each chunk. */
#include "kernels/sparse/codecs/list.h"

static void keep_top(const struct sparse_encoding *encoding, const struct sparse_chunk *chunk,
                     struct sparse_mask *mask) {
    chunk_select_top(*chunk, top_k_of(encoding, (unsigned)chunk->count), mask);
}

const struct sparse_codec topk_codec = {
    .name = "topk",
    .settings = USES_K,
    .values = OWN_VALUES,
    .other_values = ANY_VALUES,
    .select = keep_top,
    .on_gpu = GPU_KEEP_TOP,
};
