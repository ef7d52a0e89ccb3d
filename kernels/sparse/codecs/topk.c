/* Keeps the k greatest magnitudes of each chunk. */
#include "kernels/sparse/codecs/list.h"

static void keep_top(enum isa isa, const struct sparse_encoding *encoding, uint64_t first,
                     const float *x, size_t count, struct sparse_mask *mask) {
    (void)first;
    sparse_select_top(isa, x, count, top_k_of(encoding, (unsigned)count), mask);
}

const struct sparse_codec topk_codec = {
    .name = "topk",
    .settings = USES_K,
    .values = OWN_VALUES,
    .other_values = ANY_VALUES,
    .select = keep_top,
    .on_gpu = GPU_KEEP_TOP,
};
