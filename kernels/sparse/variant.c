/* The loops, compiled once per instruction set with VEC_TARGET and VARIANT set by the build. */
#include "kernels/sparse/loops/move.h"
#include "kernels/sparse/loops/select.h"
#include "kernels/sparse/loops/top.h"
#include "kernels/sparse/loops/values.h"

const struct sparse_variant VARIANT = {
    .correct = correct,
    .flushed = v_streamed,
    .moments = moments,
    .add_squares = add_squares,
    .above = above,
    .nonzero = nonzero,
    .top = top,
    .split = split,
    .count_runs = count_runs,
    .list = list,
    .compress = compress,
    .expand = expand,
    .add = add,
    .load = load,
    .store = store,
    .pack = pack,
    .unpack_int8 = unpack_int8,
};
