/* All of communicator.h that a build without NCCL's header has. */
#include "gpu/communicator.h"

gradd_code communicators_load(const char *path, int *version, gradd_error *error) {
    (void)path;
    *version = 0;
    return FAIL(error, GRADD_UNIMPLEMENTED,
                "this gradd was built without nccl.h; set NCCL_HOME and build it again");
}
