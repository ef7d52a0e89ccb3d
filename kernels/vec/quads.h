/* Where v_compress() and v_expand() take four lanes from, for targets that shuffle by a table.
 * Byte i of a result is the source of lane i. */
#pragma once

#include <stdint.h>

static inline uint32_t quad_compressed(unsigned bits) {
    static const uint32_t sources[16] = {0,      0,        0x01,     0x0100,    0x02,   0x0200,
                                         0x0201, 0x020100, 0x03,     0x0300,    0x0301, 0x030100,
                                         0x0302, 0x030200, 0x030201, 0x03020100};
    return sources[bits];
}

/* The number of bits below each: the product adds every byte to those above it. */
static inline uint32_t quad_expanded(unsigned bits) {
    return (bits * 0x00204081U & 0x01010101U) * 0x01010100U;
}
