#include "daemon/runner/team/shards.h"

#include <math.h>

#include "daemon/runner/team/meeting.h"

struct shard {
    uint64_t digest;
    uint64_t overflow;
    double sum_squares;
};

static double own_sum(const struct work *work) {
    const struct job_control *control = work->memory->control;
    double sum = 0;
    for (uint32_t p = 0; p < work->part_count; p++) {
        const struct part *part = &work->parts[p];
        const bool counts =
            !(control->marks[part->tensor - control->tensors] & MARK_COUNTED_ELSEWHERE);
        const uint64_t end = p + 1 < work->part_count ? part[1].first_chunk : work->chunk_count;
        for (uint64_t chunk = part->first_chunk; chunk < end; chunk++)
            if (counts || !isfinite(work->chunk_sums[chunk]))
                sum += work->chunk_sums[chunk];
    }
    return sum;
}

gradd_code team_add_shards(struct team *team, struct step_inputs *inputs, double *sum_squares,
                           gradd_error *error) {
    struct shard own = {0, decide_overflowed(inputs),
                        decide_needs_norm(inputs) ? own_sum(team->work) : 0};
    TRY(team_meet(team, TO_ADD_SHARDS, 0, &own.digest, sizeof own, error));
    *sum_squares = 0;
    for (uint32_t member = 0; member < team->membership.count; member++) {
        const struct shard *each = team->verdict.data[member];
        inputs->request.overflow |= each->overflow != 0;
        *sum_squares += each->sum_squares;
    }
    return GRADD_OK;
}
