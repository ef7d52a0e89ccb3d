/* Every codec. To add one, write its struct in a file of this directory and give it a row here. */
#pragma once

#include "kernels/sparse/chunk.h"
#include "kernels/sparse/codec.h"

#define FOR_EACH_CODEC(ROW)                                                                        \
    ROW(lossless)                                                                                  \
    ROW(threshold)                                                                                 \
    ROW(block)                                                                                     \
    ROW(topk)                                                                                      \
    ROW(bf16)                                                                                      \
    ROW(int8)

#define DECLARE_CODEC(name) extern const struct sparse_codec name##_codec;
FOR_EACH_CODEC(DECLARE_CODEC)

/* Two bits suit only what top-k keeps, whose magnitudes are alike. */
enum { WIDE_VALUES = (1U << SPARSE_2BIT) - 1, ANY_VALUES = (1U << SPARSE_VALUES) - 1 };
