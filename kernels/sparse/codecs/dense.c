/* The codecs that keep every element, in fewer bits. */
#include "kernels/sparse/codecs/list.h"

const struct sparse_codec bf16_codec = {.name = "bf16", .values = SPARSE_BF16};
const struct sparse_codec int8_codec = {.name = "int8", .values = SPARSE_INT8};
