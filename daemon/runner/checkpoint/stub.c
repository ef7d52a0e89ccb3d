#include "daemon/runner/checkpoint/checkpoint.h"
#pragma GCC diagnostic ignored "-Wunused-parameter"
void checkpoint_start(struct device *device, const char *directory, struct span record,
                      enum checkpoint_cause cause) {}
void checkpoint_release(void) {}
void checkpoint_wait(void) {}
gradd_code checkpoint_find(struct device *device, const char *directory, bool own,
                           struct found_checkpoint *out, gradd_error *error) {
    return FAIL(error, GRADD_NOT_FOUND, "none");
}
gradd_code checkpoint_load(struct device *device, const char *path, struct span record,
                           bool record_only, gradd_error *error) {
    return FAIL(error, GRADD_NOT_FOUND, "none");
}
