/* All of gpu.h that a build without the CUDA toolkit has. */
#include "gpu/gpu.h"

gradd_code gpu_count(int *count, gradd_error *error) {
    *count = 0;
    return FAIL(
        error, GRADD_UNIMPLEMENTED,
        "this gradd was built without the CUDA toolkit; put nvcc on PATH and build it again");
}

gradd_code gpu_open(int ordinal, struct gpu **out, gradd_error *error) {
    *out = NULL;
    return gpu_count(&ordinal, error);
}
