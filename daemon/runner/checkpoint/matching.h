/* Whether a checkpoint fits a job, and where each of its bytes belongs. Nothing here changes the
 * job. The main thread only. */
#pragma once

#include "daemon/runner/checkpoint/saved.h"

/* Names the first difference between the manifest and the job. */
gradd_code match_job(const struct saved *saved, gradd_error *error);

/* What a load takes from one checkpoint. */
struct share {
    const struct manifest *base; /* says which buffers are loaded, and has all that is not held */
    const struct range *taken;   /* of each tensor's held arrays; null for none */
};

/* Of a verified checkpoint that matches. Free `out->all` even after a failure. */
gradd_code match_file(const struct saved *saved, enum data_file file, struct share share,
                      struct targets *out, gradd_error *error);

/* Where a verified checkpoint's record is in its state file. */
gradd_code match_record(const struct saved *saved, struct span *out, gradd_error *error);
