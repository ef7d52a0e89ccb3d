/* int8 state to and from floats. */
#include "common/error.h"
#include "kernels/state.h"

_Static_assert((int)GRADD_CODE_BLOCK == (int)STATE_BLOCK, "gradd.h states the block's size");

static gradd_code check_dtype(gradd_dtype dtype, gradd_error *error) {
    if (dtype != GRADD_SIGNED_CODE && dtype != GRADD_UNSIGNED_CODE)
        return FAIL(error, GRADD_INVALID_ARGUMENT,
                    "dtype %d holds no codes; pass that of a slot of int8 state", (int)dtype);
    return GRADD_OK;
}

gradd_code gradd_codes_to_floats(gradd_dtype dtype, const uint8_t *codes, const uint8_t *scales,
                                 size_t count, float *values, gradd_error *error) {
    TRY(check_dtype(dtype, error));
    state_decode(dtype == GRADD_UNSIGNED_CODE, codes, scales, count, values);
    return GRADD_OK;
}

gradd_code gradd_codes_from_floats(gradd_dtype dtype, const float *values, size_t count,
                                   uint8_t *codes, uint8_t *scales, gradd_error *error) {
    TRY(check_dtype(dtype, error));
    state_encode(dtype == GRADD_UNSIGNED_CODE, values, count, codes, scales);
    return GRADD_OK;
}
